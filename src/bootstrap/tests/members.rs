//! The settings of a cluster's member as people type them, and what is said when it cannot join.

use std::ffi::OsString;

use super::*;
use crate::{protocol::Floor, sys::host};

const COMPLETE: [(&str, &str); 3] =
    [("ALLHANDS_SEEDS", "node0:7400"), ("ALLHANDS_MIN_SIZE", "2"), ("ALLHANDS_SECRET", SECRET)];

/// `variables` replace those of [`COMPLETE`].
fn from(variables: &[(&str, &str)]) -> Result<Builder> {
    let find = |wanted: &str| variables.iter().chain(&COMPLETE).find(|(name, _)| *name == wanted);
    Builder::from_variables(|name| find(name).map(|(_, value)| OsString::from(value)))
}

fn fault_of(variables: &[(&str, &str)]) -> Error {
    from(variables).and_then(|builder| builder.for_member()).err().expect("the settings were taken")
}

#[track_caller]
fn assert_seeds(list: &str, expected: &[&str]) {
    for builder in [from(&[("ALLHANDS_SEEDS", list)]).unwrap(), from(&[]).unwrap().seeds([list])] {
        let seeds = builder.for_member().unwrap().1.seeds;
        assert_eq!(Vec::from_iter(seeds.iter().map(ToString::to_string)), expected, "{list:?}");
    }
}

#[test]
fn seeds_mean_the_same_however_the_list_is_written() {
    for list in [
        "web-0.web:7400,10.0.0.2:7401",
        " web-0.web:7400 , 10.0.0.2:7401,\r\n",
        "web-0.web:7400 10.0.0.2:7401",
        "web-0.web:7400;10.0.0.2:7401",
        "web-0.web:7400\n\t10.0.0.2:7401\n",
        "'web-0.web:7400,10.0.0.2:7401'",
        r#""web-0.web:7400","10.0.0.2:7401""#,
        r#"["web-0.web:7400", "10.0.0.2:7401"]"#,
        r#"'["web-0.web:7400","10.0.0.2:7401"]'"#,
        "[web-0.web:7400 10.0.0.2:7401]",
        "[\n  'web-0.web:7400',\n  '10.0.0.2:7401',\n]\n",
        "- web-0.web:7400\n- \"10.0.0.2:7401\"\n",
        "tcp://web-0.web:7400/,TCP://10.0.0.2:7401",
    ] {
        assert_seeds(list, &["web-0.web:7400", "10.0.0.2:7401"]);
    }
}

#[test]
fn the_brackets_of_ipv6_are_told_from_those_of_a_list() {
    assert_seeds("[::1]:7400", &["[::1]:7400"]);
    assert_seeds("[[::1]:7400]", &["[::1]:7400"]);
    for list in ["[::1]:7400,[fd00::2]:1", "[[::1]:7400, [fd00::2]:1]", r#"["[::1]:7400","tcp://[fd00::2]:1"]"#] {
        assert_seeds(list, &["[::1]:7400", "[fd00::2]:1"]);
    }
}

#[test]
fn a_malformed_seed_is_quoted_as_it_was_typed() {
    for seed in ["web", "web:0", "web:http", "10.0.0.1", "fd00::2:7400", "[fd00::2]", "http://web:80", "$(PEERS):7400"]
    {
        for list in [seed.to_owned(), format!("node0:7400, {seed}")] {
            let by_setter = from(&[]).unwrap().seeds([&list]).for_member().err().unwrap();
            for error in [fault_of(&[("ALLHANDS_SEEDS", &list)]), by_setter] {
                assert_error(&error, ErrorKind::Config, &["ALLHANDS_SEEDS", &format!("`{seed}`"), "node0:7400"]);
            }
        }
    }
}

#[test]
fn one_error_names_just_the_settings_that_are_missing() {
    for missing in 1..1 << COMPLETE.len() {
        let is_missing = |index: usize| missing >> index & 1 == 1;
        let unset = (0..COMPLETE.len()).filter(|&index| is_missing(index)).map(|index| (COMPLETE[index].0, ""));
        let error = fault_of(&Vec::from_iter(unset));
        assert_error(&error, ErrorKind::Config, &["`Builder` setter"]);
        for (index, (name, _)) in COMPLETE.iter().enumerate() {
            assert_eq!(error.to_string().contains(name), is_missing(index), "{error}");
        }
    }
    for empty in ["[]", "[ ]", ",", "''"] {
        assert_error(&fault_of(&[("ALLHANDS_SEEDS", empty)]), ErrorKind::Config, &["without ALLHANDS_SEEDS"]);
    }
}

#[test]
fn an_unfit_setting_is_named_with_what_would_fit() {
    let (too_many, too_long) = ((Floor::MOST_MEMBERS + 1).to_string(), "n".repeat(254));
    for (name, value, words) in [
        ("ALLHANDS_MIN_SIZE", "0", "from 1 to"),
        ("ALLHANDS_MIN_SIZE", &too_many, "from 1 to"),
        ("ALLHANDS_MIN_SIZE", "-1", "a whole number"),
        ("ALLHANDS_MIN_SIZE", "50%", "a whole number"),
        ("ALLHANDS_NAME", &too_long, "1 to 253 bytes"),
        ("ALLHANDS_NAME", "web\n0", "no control character"),
        ("ALLHANDS_PORT", "70000", "such as `7400`"),
        ("ALLHANDS_PEER_TIMEOUT", "0", "such as `10s`"),
    ] {
        assert_error(&fault_of(&[(name, value)]), ErrorKind::Config, &[name, words]);
    }
}

#[test]
fn a_name_loses_its_quotes_and_is_the_hosts_unless_it_is_given() {
    let name_of = |builder: Builder| builder.for_member().unwrap().1.name;
    for typed in ["web 0", " web 0\r\n", "'web 0'", "\"web 0\""] {
        assert_eq!(name_of(from(&[("ALLHANDS_NAME", typed)]).unwrap()), "web 0");
        assert_eq!(name_of(from(&[]).unwrap().name(typed)), "web 0");
    }
    assert_eq!(name_of(from(&[("ALLHANDS_NAME", "")]).unwrap()), host::name());
}

fn member(name: &str, seed: SocketAddr) -> Builder {
    Builder::new().name(name).seeds([seed.to_string()]).min_size(2).secret(SECRET).join_timeout(BRIEF)
}

#[tokio::test]
async fn a_join_that_times_out_says_what_it_has_waited_for() {
    let (absent, cluster) = (Site::new(0), Builder::new().local_cluster(1).await.unwrap().remove(0));
    let joins = [member("alone", absent.address), cluster.invite("late").join_timeout(BRIEF)];
    let errors = within(join_all(joins.map(Builder::join_cluster))).await;
    let [alone, late] = errors.try_into().map(|errors: [_; 2]| errors.map(Result::unwrap_err)).unwrap();
    let seed = absent.address.to_string();
    let words = ["`alone`", "2.0 s", "ALLHANDS_JOIN_TIMEOUT", "min_size = 2", &seed, "refused", "ALLHANDS_PORT"];
    assert_error(&alone, ErrorKind::Timeout, &words);
    assert_error(&late, ErrorKind::Timeout, &["`late`", "ALLHANDS_JOIN_TIMEOUT", "when its members call `advance`"]);
}

#[tokio::test]
async fn a_port_that_is_taken_is_reported_under_the_members_name() {
    let taken = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = taken.local_addr().unwrap();
    let error = within(member("web-0", address).port(address.port()).join_cluster()).await.unwrap_err();
    assert_error(
        &error,
        ErrorKind::Config,
        &["`web-0`", &format!("port {} is in use", address.port()), "ALLHANDS_PORT"],
    );
}
