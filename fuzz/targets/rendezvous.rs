//! Fuzzes `allhands::fuzzing::rendezvous`.

#![cfg_attr(fuzzing, no_main)]

allhands_fuzz::target!(rendezvous);
