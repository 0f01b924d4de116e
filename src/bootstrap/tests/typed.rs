//! Settings and files as people type them, and as their tools save them.

use std::{ffi::OsString, fs, path::Path};

use tempfile::TempDir;

use super::*;
use crate::transport::handshake::Secret;

fn from(variables: &[(&str, &str)]) -> Builder {
    let lookup = |wanted: &str| variables.iter().find(|(name, _)| *name == wanted).map(|(_, it)| OsString::from(it));
    Builder::from_variables(lookup).unwrap()
}

#[track_caller]
fn assert_secret(builder: &Builder, secret: impl AsRef<[u8]>) {
    assert!(builder.given_secret().unwrap() == Some(Secret::new(secret.as_ref())));
}

fn with_secret_file(directory: &Path, contents: impl AsRef<[u8]>) -> Builder {
    fs::write(directory.join("secret"), contents).unwrap();
    Builder::new().secret_file(directory.join("secret"))
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(order).collect()
}

#[test]
fn a_secret_file_means_the_same_in_each_encoding_that_windows_saves() {
    let (directory, marked) = (TempDir::new().unwrap(), format!("\u{feff}{SECRET}\r\n"));
    for contents in [marked.clone().into(), utf16(&marked, u16::to_le_bytes), utf16(&marked, u16::to_be_bytes)] {
        assert_secret(&with_secret_file(directory.path(), contents), SECRET);
    }
    // As from `ALLHANDS_SECRET=$(cat file)`.
    assert_secret(&from(&[("ALLHANDS_SECRET", &marked)]), SECRET);
}

#[test]
fn a_secret_file_that_is_no_text_keeps_every_byte() {
    let (directory, bytes) = (TempDir::new().unwrap(), Vec::from_iter(0..=u8::MAX));
    assert_secret(&with_secret_file(directory.path(), &bytes), &bytes);
}

#[test]
fn a_secret_file_with_only_a_byte_order_mark_is_empty() {
    let directory = TempDir::new().unwrap();
    for contents in [&b"\xef\xbb\xbf"[..], b"\xef\xbb\xbf\r\n", b"\xff\xfe", b"\xfe\xff", b"\xff\xfe\r\0\n\0"] {
        let error = with_secret_file(directory.path(), contents).given_secret().unwrap_err();
        assert_error(&error, ErrorKind::Config, &["ALLHANDS_SECRET_FILE", "is empty"]);
    }
}

#[test]
fn a_time_without_a_unit_is_in_seconds() {
    for (text, millis) in [("30", 30_000), ("0.5", 500), ("1m 30", 90_000), ("1m 30s", 90_000), ("5M", 300_000)] {
        assert_eq!(from(&[("ALLHANDS_JOIN_TIMEOUT", text)]).join_timeout, Some(Duration::from_millis(millis)));
    }
}

#[test]
fn an_address_may_have_the_scheme_tcp() {
    for (text, address) in [("tcp://node0:7400", "node0:7400"), ("TCP://[::1]:7400/", "[::1]:7400")] {
        for builder in [from(&[("ALLHANDS_RENDEZVOUS", text)]), Builder::new().rendezvous(text)] {
            let (_, rendezvous) = builder.rank(1).size(2).secret(SECRET).for_launched_rank().unwrap();
            assert_eq!(rendezvous.to_string(), address);
        }
    }
}

#[test]
fn quotes_around_a_value_are_not_part_of_it() {
    let builder = from(&[
        ("RANK", "'1'"),
        ("WORLD_SIZE", "\"2\"\r"),
        ("ALLHANDS_RANK", "\"\""),
        ("ALLHANDS_RENDEZVOUS_DIR", "\"/my files\""),
        ("ALLHANDS_TRANSPORTS", "\" tcp \""),
        ("ALLHANDS_SECRET", &format!("\"{SECRET}\"")),
    ]);
    assert_secret(&builder, SECRET);
    let (settings, rendezvous) = builder.for_launched_rank().unwrap();
    assert_eq!((settings.rank, settings.size, settings.transports[0].name()), (1, 2, "tcp"));
    assert_eq!(rendezvous.to_string(), "/my files/allhands-rendezvous");
    for unpaired in ["\"", "\"a'", "a\"b\""] {
        assert_secret(&from(&[("ALLHANDS_SECRET", unpaired)]), unpaired);
    }
    let directory = TempDir::new().unwrap();
    assert_secret(&with_secret_file(directory.path(), format!("'{SECRET}'\n")), SECRET);
}

#[test]
fn a_tilde_in_a_variable_is_the_home_directory() {
    let home = TempDir::new().unwrap();
    fs::write(home.path().join("secret"), SECRET).unwrap();
    let home = home.path().to_str().unwrap();
    let builder = from(&[("HOME", home), ("ALLHANDS_SECRET_FILE", "'~/secret'"), ("ALLHANDS_RENDEZVOUS_DIR", "~")]);
    assert_secret(&builder, SECRET);
    let (_, rendezvous) = builder.rank(1).size(2).for_launched_rank().unwrap();
    assert_eq!(rendezvous.to_string(), format!("{home}/allhands-rendezvous"));
}

#[test]
fn what_a_shell_would_have_expanded_is_named_though_the_path_is_hidden() {
    for (path, sign) in [("~/secret", "`~`"), ("~someone/secret", "`~`"), ("$HOME/secret", "`$`")] {
        let error = from(&[("ALLHANDS_SECRET_FILE", path)]).given_secret().unwrap_err();
        assert_error(&error, ErrorKind::Config, &["ALLHANDS_SECRET_FILE", sign]);
    }
}

#[test]
fn ports_are_one_or_a_range() {
    let range = ["7400-7415", " 7400 - 7415\r\n", "'7400:7415'", "\"7400–7415\""].map(|text| (text, Some(7400..=7415)));
    for (text, ports) in
        range.into_iter().chain([("7400", Some(7400..=7400)), ("0", None), ("", None), ("tcp://10.96.0.7:80", None)])
    {
        let builder = from(&[("ALLHANDS_PORT", text)]).rank(1).size(2).rendezvous("node0:1").secret(SECRET);
        assert_eq!(builder.for_launched_rank().unwrap().0.ports, ports, "{text:?}");
    }
}

#[test]
fn the_first_interface_that_fits_wins_however_the_list_is_written() {
    for (list, last_byte) in [
        ("LO", 1),
        ("nic9,lo,127.0.0.2", 1),
        ("nic9, 127.0.0.2 ,lo", 2),
        ("192.0.2.1 233.252.0.0/24 2001:db8::/32 127.0.0.0/8 127.0.0.2", 1),
        ("127.0.0.9/24", 1),
        ("\"nic9\", \"127.0.0.3\"\r\n", 3),
        ("'nic9;127.0.0.3,'", 3),
    ] {
        for builder in [from(&[("ALLHANDS_INTERFACE", list)]), Builder::new().interface(list)] {
            let (settings, _) =
                builder.rank(1).size(2).rendezvous("node0:1").secret(SECRET).for_launched_rank().unwrap();
            assert_eq!(settings.interface, Some([127, 0, 0, last_byte].into()), "{list:?}");
        }
    }
}
