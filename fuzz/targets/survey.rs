//! Fuzzes `allhands::fuzzing::survey`.

#![cfg_attr(fuzzing, no_main)]

allhands_fuzz::target!(survey);
