#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| allhands::fuzzing::host_list(bytes));
