//! Secrets and mistyped settings, in a real environment.

use crate::{
    assert_mentions,
    script::{SECRET, run},
};

const TWO_RANKS: &str = "export ALLHANDS_SIZE=2 ALLHANDS_RENDEZVOUS_DIR=. ALLHANDS_INTERFACE=lo";

#[test]
fn a_mistyped_name_gets_a_warning_and_no_secret_is_logged() {
    let log = run(&format!(
        "{TWO_RANKS}
        ALLHANDS_RANK=0 ALLHANDS_SECERT={SECRET} allhands_join_timeout=1s rank ALLHANDS_RANK &
        ALLHANDS_RANK=1 ALLHANDS_SECRET={SECRET}-2 rank ALLHANDS_RANK || true
        ALLHANDS_RANK=1 ALLHANDS_SECRET= ALLHANDS_SECRET_FILE={SECRET} rank ALLHANDS_RANK || true
        ALLHANDS_RANK=1 rank ALLHANDS_RANK
        wait_for_all"
    ));
    assert_mentions(&log.0, &["different secrets", "ALLHANDS_SECRET_FILE names cannot be read"]);
    assert_eq!(log.count(&["WARN", "ALLHANDS_SECERT is no setting", "nearest is ALLHANDS_SECRET"]), 1);
    assert_eq!(log.count(&["WARN", "allhands_join_timeout is no setting", "nearest is ALLHANDS_JOIN_TIMEOUT"]), 1);
    assert_eq!([["is no setting"], ["finished"], [SECRET]].map(|parts| log.count(&parts)), [2, 2, 0], "{}", log.0);
}

#[test]
fn inspect_finds_the_secret_file_of_a_rank_or_takes_its_own() {
    let log = run(&format!(
        "{TWO_RANKS}
        unset ALLHANDS_SECRET
        allhands secret >secret
        mkfifo hold
        for rank in 0 1; do
            LINGER=1 ALLHANDS_RANK=$rank ALLHANDS_SECRET_FILE=secret rank ALLHANDS_RANK <hold &
        done
        exec 3>hold
        logged 2 lingering
        allhands inspect --pid $! >>$LOG
        ALLHANDS_SECRET_FILE=secret allhands inspect --pid $! >>$LOG
        ALLHANDS_SECRET_FILE=rank allhands inspect --pid $! 2>>$LOG || true
        exec 3>&-
        wait_for_all"
    ));
    assert_eq!([["rank 1: process"], ["another secret"]].map(|parts| log.count(&parts)), [2, 1], "{}", log.0);
}

#[test]
fn inspect_reads_a_ranks_variables_as_the_rank_does() {
    let log = run(&format!(
        r#"{TWO_RANKS}
        printf '\xef\xbb\xbf%s\r\n' {SECRET} >secret
        mkfifo hold
        export LINGER=1
        unset ALLHANDS_SECRET
        ALLHANDS_RANK=0 ALLHANDS_SECRET='"{SECRET}"' rank ALLHANDS_RANK <hold &
        ALLHANDS_RANK=1 ALLHANDS_SECRET_FILE='~/secret' rank ALLHANDS_RANK <hold &
        exec 3>hold
        logged 1 'lingering\|failed'
        for pid in $(jobs -p); do allhands inspect --pid $pid >>$LOG; done
        exec 3>&-
        wait_for_all"#
    ));
    assert_eq!(log.count(&["rank 1: process"]), 2, "{}", log.0);
}
