"""Runs a command where a kubelet can change nothing of this machine: python -m tests.pods.sandbox COMMAND...

It gets control groups under the caller's, namespaces of every kind, and overlays on the system's folders. All its
processes end with it. With no command, this only says whether it can be done here.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness.machine import ROOT, eventually

PACKAGES = ROOT / ".tools" / "containers"
MARK = "TEST_SANDBOX"
API, GATEWAY, SUBNET = "10.96.0.1", "10.77.0.1", "10.77.0.0/24"
CGROUPS = Path("/sys/fs/cgroup")
NEEDED = {"cpu", "cpuacct", "cpuset", "devices", "freezer", "memory", "pids"}
UNSHARE = "unshare", "--net", "--pid", "--uts", "--ipc", "--cgroup", "--mount-proc", "--kill-child"

# A kubelet sets these for the whole machine, unless it finds them so.
SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}

ENTER = """
for group in $GROUPS_OF_TEST; do echo $$ >"$group/cgroup.procs"; done
exec "$@"
"""

# The shell stays, to reap what is orphaned.
PREPARE = f"""
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs {CGROUPS}
for each in $HIERARCHIES; do
    mkdir "{CGROUPS}/${{each#name=}}"
    [[ $each = name=* ]] && options=none,$each || options=$each
    mount -t cgroup -o "$options" cgroup "{CGROUPS}/${{each#name=}}"
done
mount -t tmpfs -o mode=755 tmpfs /run
for top in usr etc var opt; do
    layer=${MARK}/$top
    mkdir -p "$layer"/{{upper,work}} "$PACKAGES/$top"
    mount -t overlay overlay -o "lowerdir=$PACKAGES/$top:/$top,upperdir=$layer/upper,workdir=$layer/work" "/$top"
done
ldconfig
rm -f /etc/hosts /etc/resolv.conf
echo 127.0.0.1 localhost node >/etc/hosts
touch /etc/resolv.conf
for each in $SYSCTLS; do
    file=$(mktemp -p /run)
    echo "${{each#*=}}" >"$file"
    mount --bind "$file" "/proc/sys/${{each%=*}}"
done
mount --make-rshared /
hostname node
ip link set lo up
ip address add {API}/32 dev lo
ip link add name pods up type bridge
ip address add {GATEWAY}/24 dev pods
"$@" || exit
"""


def own_groups():
    """The folder of this process's control group, by the controllers of each hierarchy of cgroup v1."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    folders = {names: CGROUPS / names.removeprefix("name=") / path.lstrip("/") for _, names, path in lines if names}
    return {names: folder for names, folder in folders.items() if folder.is_dir()}


def obstacle():
    if os.geteuid():
        return "they need root"
    if missing := [name for name in ("apt-get", "git", "ip", "unshare") if not shutil.which(name)]:
        return f"they need {', '.join(missing)}"
    groups = own_groups()
    if missing := NEEDED.difference(*(names.split(",") for names in groups)):
        return f"they need cgroup v1, which here lacks {', '.join(sorted(missing))}"
    if closed := [folder for folder in groups.values() if not os.access(folder, os.W_OK)]:
        return f"{closed[0]} cannot be written"
    if "overlay" not in Path("/proc/filesystems").read_text().split():
        return "the kernel has no overlayfs"
    trial = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    return trial.stderr.strip() if trial.returncode else ""


def remove(group):
    eventually(lambda: not any(each.read_text() for each in group.rglob("cgroup.procs")), f"{group} to be empty")
    for folder, _, _ in os.walk(group, topdown=False):
        os.rmdir(folder)


def run(command):
    name, groups = f"phalanx-test-{secrets.token_hex(4)}", own_groups()
    made = [folder / name for folder in groups.values()]
    with tempfile.TemporaryDirectory(prefix="phalanx-pods-") as folder:
        env = os.environ | {
            MARK: folder,
            "PACKAGES": str(PACKAGES),
            "GROUPS_OF_TEST": " ".join(map(str, made)),
            "HIERARCHIES": " ".join(groups),
            "SYSCTLS": " ".join(f"{key}={value}" for key, value in SYSCTLS.items()),
        }
        try:
            for group in made:
                group.mkdir()
            for file in "cpuset.cpus", "cpuset.mems":  # a new group has none
                (groups["cpuset"] / name / file).write_text((groups["cpuset"] / file).read_text())
            inside = [*UNSHARE, "bash", "-ec", PREPARE, "bash", *command]
            return subprocess.run(["bash", "-ec", ENTER, "bash", *inside], env=env).returncode
        finally:
            for group in filter(Path.exists, made):
                remove(group)


if __name__ == "__main__":
    if why := obstacle():
        sys.exit(f"Real pods cannot run here: {why}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(run(sys.argv[1:]) if sys.argv[1:] else 0)
