//! `info` and `secret`.

use crate::*;

#[test]
fn secrets_are_long_and_differ() {
    let secrets = Job::in_shell("$ALLHANDS secret && $ALLHANDS secret", "").ends_with(0).words("stdout", 2);
    assert!(secrets.iter().all(|secret| secret.len() == 64 && secret.bytes().all(|byte| byte.is_ascii_hexdigit())));
    assert_ne!(secrets[0], secrets[1]);
}

#[test]
fn info_describes_every_backend() {
    let report = Job::in_shell("exec $ALLHANDS info", "").ends_with(0).text("stdout");
    for (name, found) in allhands::backends() {
        let first_line = if found.is_ok() { "max_msg_size" } else { "unavailable" };
        assert!(report.contains(&format!("{name}\n  {first_line}")), "{report}");
    }
}

#[test]
fn a_closed_stdout_is_no_panic() {
    for command in ["info", "secret", "--help"] {
        let (_, writer) = io::pipe().unwrap();
        let job = Job::spawn(&format!("exec $ALLHANDS {command}"), "", Some(writer.into()));
        assert_eq!(job.ends_with(0).text("stderr"), "");
    }
}
