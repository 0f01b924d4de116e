"""The other libraries: how each is installed, configured and started."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path.home() / ".cache" / "allhands-peers"
PACKAGES = {"openmpi": ["openmpi=5", "ucx"], "mpich": ["mpich=5"], "torch": ["pytorch-cpu=2", "numpy"]}

# Every peer is held to the loopback interface.
COMMON = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_coll": "^ucc",
    "UCX_NET_DEVICES": "lo",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}
MPICH_OVER_LIBFABRIC = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi"}
PEERS = {
    "shm": {
        "openmpi": {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm", "OMPI_MCA_osc": "sm"},
        "openmpi+ucx": {
            "OMPI_MCA_pml": "ucx",
            "OMPI_MCA_btl": "self",
            "OMPI_MCA_osc": "sm",
            "OMPI_MCA_opal_common_ucx_tls": "any",
            "OMPI_MCA_opal_common_ucx_devices": "any",
            "UCX_TLS": "self,sm",
        },
        "mpich": {"UCX_TLS": "self,sm"},
    },
    "tcp": {
        "openmpi": {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_osc": "^sm,ucx"},
        "mpich": MPICH_OVER_LIBFABRIC,
    },
    "ofi": {"mpich": MPICH_OVER_LIBFABRIC},
}


def install(package: str) -> Path:
    """Installs a library from conda-forge, and returns its prefix."""
    prefix = CACHE / package
    if not (prefix / "bin").exists():
        create = ["micromamba", "create", "-yq", "-p", str(prefix), "-c", "conda-forge", *PACKAGES[package]]
        subprocess.run(create, check=True, stdout=subprocess.DEVNULL)
    return prefix


def build(package: str, program: str) -> Path:
    """Builds one of the C programs here against one MPI."""
    prefix, source = install(package), HERE / f"{program}.c"
    binary, lib = prefix / program, prefix / "lib"
    if not binary.exists() or binary.stat().st_mtime < source.stat().st_mtime:
        link = [f"-I{prefix}/include", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lmpi"]
        subprocess.run(["gcc", "-O3", "-march=native", source, "-o", binary, *link], check=True)
    return binary


def launchers(program: str, transport: str, ranks: int) -> dict[str, tuple[list, dict[str, str]]]:
    """Each library's command for that program, and its environment."""
    oversubscribed = ranks > len(os.sched_getaffinity(0))
    found = {}
    for name, env in PEERS[transport].items():
        package = name.split("+")[0]
        if oversubscribed and name != "openmpi":
            continue  # the others never give up a core
        binary = build(package, program)
        if package == "mpich":
            flags = ["-bind-to", "core", "-iface", "lo", "-hosts", "127.0.0.1"]
        else:
            flags = ["--oversubscribe", "--bind-to", "none" if oversubscribed else "core"]
        found[name] = [binary.parent / "bin" / "mpiexec", "-n", str(ranks), *flags, binary], env
    return found
