//! What the targets have in common.

/// Fuzzes this function of `allhands::fuzzing`. That exists only under `--cfg fuzzing`, and `--workspace` builds without.
#[macro_export]
macro_rules! target {
    ($function:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|bytes: &[u8]| allhands::fuzzing::$function(bytes));

        #[cfg(not(fuzzing))]
        fn main() -> Result<(), &'static str> {
            Err(concat!("run this as `cargo fuzz run ", stringify!($function), "`"))
        }
    };
}
