//! Pods made of namespaces, with the variables that Kubernetes would give them. `/etc/hosts` stands in for its DNS.

use yaml_rust2::{Yaml, YamlLoader};

use crate::script::run_with_pods;

/// The service and the job.
fn manifest() -> [Yaml; 2] {
    YamlLoader::load_from_str(include_str!("../../deploy/indexed-job.yaml")).unwrap().try_into().unwrap()
}

fn text(value: &Yaml) -> &str {
    value.as_str().unwrap()
}

/// Starts rank 0 last, and publishes its name only once every other has failed to look it up.
fn with_a_late_name(size: i64, name: &str, command: &str) -> String {
    format!(
        "for index in $(seq {size} -1 1); do
            index=$((index - 1))
            pod set-$index $index {command} rank INDEX
        done
        logged $(({size} - 1)) 'waiting for rank 0.*lookup'
        echo 10.0.0.1 {name} >>/etc/hosts
        wait_for_all"
    )
}

#[test]
fn the_manifest_runs_all_ranks_at_once_and_names_them_before_they_are_ready() {
    let [service, job] = manifest();
    let (spec, pod) = (&job["spec"], &job["spec"]["template"]["spec"]);
    assert_eq!((text(&spec["completionMode"]), &spec["parallelism"]), ("Indexed", &spec["completions"]));
    assert_eq!((text(&service["spec"]["clusterIP"]), &pod["subdomain"]), ("None", &service["metadata"]["name"]));
    assert_eq!(text(&service["spec"]["selector"]["job-name"]), text(&job["metadata"]["name"]));
    assert_eq!(service["spec"]["publishNotReadyAddresses"], Yaml::Boolean(true));
}

#[test]
fn the_manifest_neither_restarts_a_lost_pod_nor_stops_the_others() {
    let [_, job] = manifest();
    let spec = &job["spec"];
    assert_eq!(spec["backoffLimitPerIndex"].as_i64(), Some(0));
    assert_eq!(text(&spec["template"]["spec"]["restartPolicy"]), "Never");
    // Past either of these limits, Kubernetes ends every pod.
    assert!(spec["backoffLimit"].is_badvalue() && spec["maxFailedIndexes"].is_badvalue());
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn pods_with_the_manifests_variables_join_once_their_name_appears() {
    let [service, job] = manifest();
    let (size, container) =
        (job["spec"]["completions"].as_i64().unwrap(), &job["spec"]["template"]["spec"]["containers"][0]);
    let variables = container["env"].as_vec().unwrap().iter();
    let variables = String::from_iter(variables.map(|it| format!("{}={} ", text(&it["name"]), text(&it["value"]))));
    let name = format!("{}-0.{}", text(&job["metadata"]["name"]), text(&service["metadata"]["name"]));
    let (mount, start) = (
        text(&container["volumeMounts"][0]["mountPath"]),
        with_a_late_name(size, &name, &format!("{variables} JOB_COMPLETION_INDEX=$index")),
    );
    let log = run_with_pods(&format!(
        "unset ALLHANDS_SECRET
        mkdir -p {mount}/..data
        allhands secret >{mount}/..data/secret
        ln -s ..data/secret {mount}/secret
        {start}"
    ));
    log.assert_jobs(1, size as usize, "Indexed Job");
    assert_eq!(log.count(&["WARN"]), 0, "{}", log.0);
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn a_leader_worker_set_and_a_stateful_set_join_too() {
    for (source, variables) in [
        ("LeaderWorkerSet", "LWS_WORKER_INDEX=$index LWS_GROUP_SIZE=3 LWS_LEADER_ADDRESS=set-0.pods"),
        ("StatefulSet", "ALLHANDS_SIZE=3 ALLHANDS_RENDEZVOUS=set-0.pods:7400"),
    ] {
        run_with_pods(&with_a_late_name(3, "set-0.pods", variables)).assert_jobs(1, 3, source);
    }
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn hosts_whose_names_do_not_resolve_meet_through_a_directory() {
    let log = run_with_pods(
        "for index in 2 1 0; do
            pod set-$index $index ALLHANDS_RANK=$index ALLHANDS_SIZE=3 ALLHANDS_RENDEZVOUS_DIR=. rank INDEX
        done
        wait_for_all",
    );
    log.assert_jobs(1, 3, "allhands");
}
