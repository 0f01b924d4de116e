//! Fuzzes `allhands::fuzzing::host_list`.

#![cfg_attr(fuzzing, no_main)]

allhands_fuzz::target!(host_list);
