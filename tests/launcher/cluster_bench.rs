//! `bench --cluster`, at sizes that say nothing about speed.

use crate::*;

#[test]
fn the_cluster_benchmark_gives_every_figure() {
    for backend in ["shm", "tcp"] {
        let options = "--csv --cluster --members 3 --trials 3 --state 2MiB --grow-to 6";
        let line = format!("export ALLHANDS_TRANSPORTS={backend}; exec $ALLHANDS bench {options}");
        let csv = Job::in_shell(&line, "").ends_with(0).text("stdout");
        let rows = Vec::from_iter(csv.lines().map(|line| Vec::from_iter(line.split(','))));
        assert_eq!(rows.len(), 15, "{csv}");
        for row in &rows {
            assert!(
                row[2..4].iter().all(|figure| figure.parse::<f64>().unwrap().is_finite()) && row[4] == "3",
                "{csv}"
            );
        }
        let share: f64 = rows.iter().find(|row| row[0].contains("fair share")).unwrap()[3].parse().unwrap();
        assert!((0.99..1.01).contains(&share), "{csv}");
    }
}

#[test]
fn the_cluster_benchmark_says_why_a_member_failed() {
    let job = Job::in_shell("exec $ALLHANDS bench --cluster hand-over --members 3 --state 1PiB", "").ends_with(1);
    let error = job.text("stderr");
    assert!(error.contains("ended with exit status: 1") && error.contains("memory"), "{error}");
}
