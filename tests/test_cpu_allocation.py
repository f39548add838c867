import subprocess
import sys

from latenthive.actors.runtime.cpu_allocation import CoreAllocator

LOCK_HOLDER_SCRIPT = """
import fcntl, sys
file = open(sys.argv[1], "w")
fcntl.lockf(file, fcntl.LOCK_EX, 1, 1)
print(flush=True)
sys.stdin.read()
"""


def test_core_share_halves_while_another_process_holds_lock_and_recovers_on_exit(tmp_path):
    share = CoreAllocator(tmp_path / "cores", 8)
    assert share.acquire() == 8
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, tmp_path / "cores"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lock_holder:
        lock_holder.stdout.readline()
        assert share.acquire() == 4
        lock_holder.kill()
    assert share.acquire() == 8
