//! What someone reads who captures all traffic between hosts.

use std::{
    fs::File,
    io::{Read, Write},
    process,
};

use socket2::{Domain, Protocol, Socket, Type};

use crate::script::run_with_pods;

const END: &[u8] = b"end of capture";

/// Copies each packet of this network namespace to the file `captured`, up to one that has `END`.
pub fn capture() -> ! {
    let every_protocol = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
    let mut socket = Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol)).unwrap();
    // Room for all of it, so that nothing is dropped.
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 256 << 20).unwrap();
    let (mut file, mut packet) = (File::create("captured").unwrap(), vec![0; 1 << 18]);
    loop {
        let len = socket.read(&mut packet).unwrap();
        if packet[..len].ends_with(END) {
            process::exit(0);
        }
        file.write_all(&packet[..len]).unwrap();
    }
}

/// Whether the capture has a message, the table of addresses, and the host's name that `inspect` is told.
fn legible(setup: &str) -> [bool; 3] {
    let log = run_with_pods(&format!(
        r#"{setup}
        export ALLHANDS_SIZE=2 ALLHANDS_RENDEZVOUS=10.0.0.1:7400 MESSAGE='attack at dawn' LINGER=1
        rank capture &
        until [ -e captured ]; do sleep 0.02; done
        mkfifo go0 go1
        for index in 0 1; do
            pod far-away-$index $index ALLHANDS_RANK=$index bash -c 'exec rank INDEX < <(cat go$INDEX)'
        done
        logged 2 lingering
        address=$(ip netns exec far-away-1 ss -Hltn | grep -o '10.0.0.2:[0-9]*')
        ip netns exec far-away-0 allhands inspect --json $address | grep -c far-away-1
        : >go0 >go1
        logged 2 finished
        ip netns exec far-away-0 bash -c 'printf "end of capture" >/dev/udp/10.0.0.2/9'
        wait_for_all
        [ $(stat -c %s captured) -gt 1000000 ]
        for text in "$MESSAGE" $address far-away-1; do
            if grep -qaF "$text" captured; then echo "legible: $text" >>$LOG; fi
        done"#
    ));
    log.assert_jobs(1, 2, "allhands");
    log.assert_linked_by("tcp");
    ["attack", "10.0.0.2:", "far-away"].map(|text| log.count(&[&format!("legible: {text}")]) > 0)
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn nothing_of_a_job_with_default_settings_is_legible() {
    assert_eq!(legible(""), [false; 3]);
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn all_of_a_job_with_encryption_off_is_legible() {
    assert_eq!(legible("export ALLHANDS_ENCRYPTION=off"), [true; 3]);
}
