//! Fuzzes `allhands::fuzzing::frame`.

#![cfg_attr(fuzzing, no_main)]

allhands_fuzz::target!(frame);
