# `pod NAME INDEX COMMAND...` runs a command on a host of its own, 10.0.0.INDEX+1, which is cabled to this one.
ip link add switch type bridge
ip link set switch up

pod() {
    local name=$1 index=$2
    shift 2
    ip netns add "$name"
    ip link add "to$index" type veth peer name eth0 netns "$name"
    ip link set "to$index" master switch up
    ip -n "$name" address add "10.0.0.$((index + 1))/24" dev eth0
    ip -n "$name" link set eth0 up
    ip -n "$name" link set lo up
    ip netns exec "$name" unshare --uts sh -c 'hostname "$0" && exec "$@"' "$name" \
        env HOSTNAME="$name" KUBERNETES_SERVICE_HOST=kubernetes INDEX="$index" "$@" &
}
