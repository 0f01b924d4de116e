use std::{ffi::OsString, net::IpAddr, os::unix::ffi::OsStringExt};

use super::*;
use crate::{
    bootstrap::{
        address::Address,
        address_record::{of_this_host, open_backends},
    },
    memory::Arena,
    transport::Choice,
    wire::AddressRecord,
    wire::Compression,
};

fn from(variables: &[(&str, &str)]) -> Result<Builder> {
    Builder::from_variables(|wanted| {
        let (_, value) = variables.iter().find(|(name, _)| wanted.strip_prefix("ALLHANDS_") == Some(name))?;
        Some(value.into())
    })
}

fn complete() -> Builder {
    Builder::new().rank(1).size(2).rendezvous("127.0.0.1:7400").secret(SECRET)
}

#[test]
fn every_variable_is_read_as_people_type_it() {
    let builder = from(&[
        ("RANK", " 3\n"),
        ("SIZE", "4"),
        ("RENDEZVOUS", " [::1]:7400 "),
        ("SECRET", "s3cret\n"),
        ("NO_SECRET", "false"),
        ("TRANSPORTS", "TCP, shm,tcp"),
        ("MAX_MSG_SIZE", "1 MiB"),
        ("JOIN_TIMEOUT", "2 S\r\n"),
        ("PEER_TIMEOUT", "500MS"),
        ("EAGER_LIMIT", "0"),
        ("CMA", "Off"),
        ("ARENA_SIZE", "2gib"),
        ("SOCKET_BUFFER", "4096"),
    ]);
    let (settings, rendezvous) = builder.unwrap().for_launched_rank().unwrap();
    assert_eq!((settings.rank, settings.size, rendezvous.to_string()), (3, 4, "[::1]:7400".into()));
    assert_eq!(format!("{:?}", settings.transports), r#"["tcp", "shm"]"#);
    assert_eq!((settings.join_timeout.as_millis(), settings.peer_timeout.as_millis()), (2000, 500));
    assert_eq!((settings.max_msg_size, settings.eager_limit, settings.cma), (1 << 20, Some(0), false));
    assert_eq!((settings.arena_size, settings.socket_buffer), (2 << 30, Some(4096)));
}

#[test]
fn the_shutdown_timeout_is_ten_seconds_unless_set_and_may_be_zero() {
    for (text, seconds) in [("", 10), ("0", 0), ("1m", 60)] {
        let (settings, _) = from(&[("SIZE", "1"), ("SHUTDOWN_TIMEOUT", text)]).unwrap().for_launched_rank().unwrap();
        assert_eq!(settings.shutdown_timeout, Duration::from_secs(seconds));
    }
}

#[test]
fn compression_is_a_switch_or_a_level() {
    use Compression::{Auto, Level, Off};
    let spellings =
        [("", Auto), (" AUTO\r\n", Auto), ("on", Auto), ("Off", Off), ("0", Off), ("1", Level(1)), ("-5", Level(-5))];
    for (text, compression) in spellings {
        assert_eq!(from(&[("COMPRESSION", text)]).unwrap().compression, compression, "{text:?}");
    }
}

#[test]
fn empty_variables_count_as_unset() {
    let builder = from(&[("RANK", ""), ("SIZE", " "), ("TRANSPORTS", ""), ("JOIN_TIMEOUT", "")]).unwrap();
    assert!(!builder.is_launched());
    let (settings, _) = builder.size(1).for_launched_rank().unwrap();
    assert_eq!(format!("{:?}", settings.transports), r#"["shm", "tcp"]"#);
    assert_eq!((settings.join_timeout.as_secs(), settings.peer_timeout.as_secs()), (60, 10));
}

#[test]
fn a_malformed_variable_is_named_with_its_value_and_an_example() {
    for (name, value, example) in [
        ("RANK", "-1", "`4`"),
        ("SIZE", "99999999999999999999999", "`4`"),
        ("JOIN_TIMEOUT", "1:30", "`2s`"),
        ("MAX_MSG_SIZE", "big", "`1 MiB`"),
        ("CMA", "maybe", "`off`"),
        ("COMPRESSION", "zstd", "`auto`"),
        ("ADVERTISE", "10.0.0.1:80", "`10.0.0.1`"),
        ("PORT", "65536", "`7400-7415`"),
        ("PORT", "7400,7401", "`7400-7415`"),
        ("PORT", "7400-", "`7400-7415`"),
        ("ENCRYPTION", "tls", "`off`"),
        ("TRANSPORTS", ",", "`shm,tcp`"),
        ("RENDEZVOUS", "node0", "`node0:7400`"),
        ("RENDEZVOUS", "node0:0", "`node0:7400`"),
        ("RENDEZVOUS", "udp://node0:7400", "`node0:7400`"),
    ] {
        let error = from(&[(name, value)]).unwrap_err();
        assert_error(&error, ErrorKind::Config, &[&format!("ALLHANDS_{name} is `{value}`"), example]);
    }
    let error = Builder::from_variables(|_| Some(OsString::from_vec(vec![0xff]))).unwrap_err();
    assert_error(&error, ErrorKind::Config, &["ALLHANDS_RANK"]);
}

#[test]
fn wrong_or_missing_settings_are_named() {
    for (builder, words) in [
        (Builder::new(), &["`allhands run -n N -- PROGRAM`", "join_or_spawn"][..]),
        (from(&[("RANK", "1"), ("SECRET", "x")]).unwrap(), &["without ALLHANDS_SIZE, ALLHANDS_RENDEZVOUS;"]),
        (complete().secret(""), &["without ALLHANDS_SECRET;", "ALLHANDS_NO_SECRET"]),
        (complete().rank(2), &["rank is 2", "size 2"]),
        (complete().size(1), &["rank is 1", "size 1"]),
        (complete().size(0), &["size is 0"]),
        (complete().size(usize::MAX), &["65536"]),
        (complete().max_msg_size(127), &["127", "128"]),
        (from(&[("SIZE", "1"), ("TRANSPORTS", "shm,UDP")]).unwrap(), &["ALLHANDS_TRANSPORTS", "`udp`", "from shm, "]),
        (complete().transports([""; 0]), &["empty", "from shm, "]),
        #[cfg(not(feature = "ofi"))]
        (complete().transports(["ofi"]), &["libfabric", "`--features ofi`"]),
        (complete().compression(Compression::Level(23)), &["ALLHANDS_COMPRESSION", "23", "1 to 22"]),
        (complete().peer_timeout(Duration::ZERO), &["peer_timeout"]),
        (complete().interface("nic9"), &["ALLHANDS_INTERFACE", "`nic9`", "lo (127.0.0.1)"]),
        (complete().interface("nic9, 233.252.0.0/24"), &["`nic9, 233.252.0.0/24`", "lo (127.0.0.1)"]),
        (complete().interface("lo,10.0.0.0/33"), &["ALLHANDS_INTERFACE", "`10.0.0.0/33`", "`10.1.0.0/16`"]),
        (complete().ports(std::ops::RangeInclusive::new(7415, 7400)), &["ALLHANDS_PORT", "7415-7400"]),
        (complete().ports(0..=7400), &["ALLHANDS_PORT", "0-7400"]),
        (
            from(&[("SIZE", "1"), ("TLS_CA", "ca.pem"), ("ENCRYPTION", "off")]).unwrap(),
            &["ALLHANDS_ENCRYPTION", "_TLS_"],
        ),
        (complete().advertise([0, 0, 0, 0]), &["ALLHANDS_ADVERTISE", "0.0.0.0"]),
        (complete().secret_file("/dev/null").no_secret(true), &["ALLHANDS_SECRET_FILE", "empty"]),
        (complete().secret_file("/dev/zero"), &["ALLHANDS_SECRET_FILE", "1 MiB"]),
        (complete().secret_file("/"), &["ALLHANDS_SECRET_FILE", "directory"]),
        #[cfg(not(feature = "tls"))]
        (from(&[("SIZE", "1"), ("TLS_CA", "ca.pem")]).unwrap(), &["ALLHANDS_TLS_", "`--features tls`"]),
        (complete().rendezvous("7400"), &["`7400`", "node0:7400"]),
    ] {
        assert_error(&builder.for_launched_rank().unwrap_err(), ErrorKind::Config, words);
    }
}

#[test]
fn debug_output_hides_the_secret() {
    assert!(format!("{:?}", complete()).contains("secret: Some(<hidden>)"));
    // Also where it is given in place of its file.
    for name in ["SECRET", "SECRET_FILE", "TLS_KEY"] {
        let builder = from(&[("SIZE", "1"), (name, SECRET)]).unwrap();
        let shown = format!("{builder:?} {:?}", builder.for_launched_rank());
        assert!(!shown.contains("sesame"), "{shown}");
    }
}

#[test]
fn a_rank_takes_links_where_the_others_can_reach_it() {
    let interface = |address, local: &str| Address::parse(address).unwrap().interface_for(local.parse().unwrap());
    assert!(interface("localhost:1", "127.0.0.1").is_loopback());
    assert!(interface("[::1]:1", "::1").is_loopback());
    assert_eq!(interface("node0:1", "10.0.0.2"), IpAddr::from([10, 0, 0, 2]));
    // On rank 0's host, where its name resolves to 127.0.1.1.
    assert!(interface("node0:1", "127.0.0.1").is_unspecified());
}

#[test]
fn a_rank_is_oversubscribed_when_those_on_its_cpus_outnumber_them() {
    let is_oversubscribed = |ranks: &[(&str, u64)]| {
        let record = |&(host, cpus): &(&str, u64)| AddressRecord {
            host: host.into(),
            cpus: vec![cpus],
            ..AddressRecord::default()
        };
        let table: Vec<_> = ranks.iter().map(record).collect();
        table[0].is_oversubscribed_in(&table)
    };
    assert!(!is_oversubscribed(&[("a", 0b11), ("a", 0b11), ("b", 0b11)]));
    assert!(!is_oversubscribed(&[("a", 0b01), ("a", 0b10), ("a", 0b10)]));
    assert!(is_oversubscribed(&[("a", 0b11), ("a", 0b01), ("a", 0b10)]));
    assert!(is_oversubscribed(&[("a", 0b01), ("a", 0b11)]));
    let ours = of_this_host();
    assert!(!ours.host.is_empty() && !ours.cpus.is_empty());
}

#[tokio::test]
async fn a_backend_that_cannot_open_is_skipped_unless_it_is_the_last() {
    // No host has this address, which is kept for documentation, so TCP cannot listen there.
    let nowhere = IpAddr::from([192, 0, 2, 1]);
    let (settings, _) = complete().cma(false).for_launched_rank().unwrap();
    let options = settings.backend_options(Arc::new(Arena::new(0)), nowhere, nowhere, None).unwrap();
    assert_eq!(open_backends(&[Choice::Tcp, Choice::Shm], &options).unwrap().len(), 1);
    assert_error(&open_backends(&[Choice::Tcp], &options).err().unwrap(), ErrorKind::Io, &["tcp: Cannot assign"]);
}
