# Makes new namespaces into a host named node0, with loopback and no name server.
hostname node0
ip link set lo up
# With no other address than 127.0.0.1, the C library resolves no name for Slurm or torch.
ip address add 127.0.0.2/8 dev lo
echo '127.0.0.1 localhost node0' >hosts
printf '%s: files\n' passwd group hosts >nsswitch.conf
mount --bind hosts /etc/hosts
mount --bind nsswitch.conf /etc/nsswitch.conf
mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
