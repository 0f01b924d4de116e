//! A build that lacks a feature says so when it is asked for it. Every other suite may have all the features.

#![cfg(not(any(feature = "ofi", feature = "tls")))]

use std::time::Duration;

use allhands::{Builder, ErrorKind};
use tokio::time::timeout;

#[tokio::test]
async fn a_setting_that_needs_a_missing_feature_is_refused_with_the_remedy() {
    let with_ofi = Builder::new().transports(["ofi"]);
    // SAFETY: this is the program's only test, so no other thread reads the environment.
    unsafe { std::env::set_var("ALLHANDS_TLS_CA", "ca.pem") };
    let with_tls = Builder::from_env().unwrap();
    for (builder, parts) in
        [(with_ofi, ["libfabric", "`--features ofi`"]), (with_tls, ["ALLHANDS_TLS_", "`--features tls`"])]
    {
        let error = timeout(Duration::from_secs(60), builder.size(1).join()).await.unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config, "{error}");
        assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
    }
}
