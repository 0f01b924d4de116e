//! Fuzzes `allhands::fuzzing::handshake`.

#![cfg_attr(fuzzing, no_main)]

allhands_fuzz::target!(handshake);
