# Starts a Slurm cluster whose one node is this host.
mkdir /run/munge state spool
head -c 128 /dev/urandom >munge.key
chmod 600 munge.key
munged --force --key-file "$PWD/munge.key" --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"

export SLURM_CONF=$PWD/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=node0(127.0.0.1)
SlurmUser=root
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=node0 NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=node0 Default=YES
END
(slurmctld -D &)
(slurmd -D &)
until [ "$(sinfo --noheader --format %t)" = idle ]; do sleep 0.1; done
