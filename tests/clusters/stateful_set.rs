//! The manifest of a cluster, and pods made of namespaces that have its variables.

use yaml_rust2::{Yaml, YamlLoader};

use crate::script::run_with_pods;

/// The headless service, the clients' service, the disruption budget and the set.
fn manifest() -> [Yaml; 4] {
    YamlLoader::load_from_str(include_str!("../../deploy/statefulset.yaml")).unwrap().try_into().unwrap()
}

fn text(value: &Yaml) -> &str {
    value.as_str().unwrap()
}

fn container(set: &Yaml) -> &Yaml {
    &set["spec"]["template"]["spec"]["containers"][0]
}

fn named<'a>(list: &'a Yaml, name: &str) -> &'a Yaml {
    list.as_vec().unwrap().iter().find(|item| text(&item["name"]) == name).unwrap()
}

#[test]
fn the_founders_find_each_other_before_they_are_ready_and_are_a_majority() {
    let [headless, _, _, set] = manifest();
    let (spec, variable) = (&set["spec"], |name| text(&named(&container(&set)["env"], name)["value"]));
    assert_eq!((text(&headless["spec"]["clusterIP"]), &spec["serviceName"]), ("None", &headless["metadata"]["name"]));
    assert_eq!(headless["spec"]["publishNotReadyAddresses"], Yaml::Boolean(true));
    assert_eq!(text(&spec["podManagementPolicy"]), "Parallel");
    assert_eq!(variable("ALLHANDS_SEEDS"), format!("{}:{}", text(&spec["serviceName"]), variable("ALLHANDS_PORT")));
    assert_eq!(variable("ALLHANDS_MIN_SIZE").parse(), Ok(spec["replicas"].as_i64().unwrap() / 2 + 1));
}

#[test]
fn clients_reach_only_ready_members_and_one_is_stopped_at_a_time() {
    let [headless, clients, budget, set] = manifest();
    let (pod, container) = (&set["spec"]["template"], container(&set));
    let [of_budget, of_set] = [&budget, &set].map(|it| &it["spec"]["selector"]["matchLabels"]);
    for selector in [&headless["spec"]["selector"], &clients["spec"]["selector"], of_budget, of_set] {
        assert_eq!(*selector, pod["metadata"]["labels"]);
    }
    assert!(clients["spec"]["publishNotReadyAddresses"].is_badvalue());
    assert_eq!(budget["spec"]["maxUnavailable"].as_i64(), Some(1));
    for port in [&clients["spec"]["ports"][0]["targetPort"], &container["readinessProbe"]["httpGet"]["port"]] {
        let port = named(&container["ports"], text(port))["containerPort"].as_i64().unwrap();
        assert_eq!(text(&container["args"][0]), format!("0.0.0.0:{port}"));
    }
    let pause = container["lifecycle"]["preStop"]["sleep"]["seconds"].as_i64().unwrap();
    assert!(pause < pod["spec"]["terminationGracePeriodSeconds"].as_i64().unwrap());
}

/// `/etc/hosts` stands in for DNS. Each pod comes back at another address, as in a rolling update.
#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn pods_with_the_manifests_variables_keep_their_state_while_all_are_replaced() {
    let [headless, _, _, set] = manifest();
    let variables = container(&set)["env"].as_vec().unwrap().iter();
    let variables = String::from_iter(variables.map(|it| format!("{}={} ", text(&it["name"]), text(&it["value"]))));
    let (service, mount) =
        (text(&headless["metadata"]["name"]), text(&container(&set)["volumeMounts"][0]["mountPath"]));
    let log = run_with_pods(&format!(
        r#"unset ALLHANDS_SECRET
        mkdir -p {mount}
        allhands secret >{mount}/secret
        start() {{
            pod search-$1 $2 {variables} RESOLV_MULTI=on rank member
            pids[$1]=$!
            echo 10.0.0.$(($2 + 1)) {service} >>/etc/hosts
        }}
        for index in 0 1 2; do start $index $index; done
        for index in 0 1 2; do logged 1 "handed over name=.search-$index. members=3"; done
        for index in 2 1 0; do
            kill ${{pids[index]}}
            wait ${{pids[index]}}
            ip netns delete search-$index
            others=$(grep -v "^10.0.0.$((index + 1)) " /etc/hosts)
            echo "$others" >/etc/hosts
            before=$(grep -c 'handed over' "$LOG")
            start $index $((index + 3))
            logged $((before + 3)) 'handed over'
        done
        kill ${{pids[@]}}
        for pid in ${{pids[@]}}; do wait $pid; done"#
    ));
    let handed_over = Vec::from_iter(log.0.lines().filter(|line| line.contains("handed over")));
    assert!(handed_over.iter().rev().take(9).all(|line| line.ends_with("members=3 is_fresh=false")), "{}", log.0);
    assert_eq!(log.count(&["WARN"]) + log.count(&["ERROR"]), 0, "{}", log.0);
}
