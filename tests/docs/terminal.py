"""One bash on a terminal, in which a page's commands run one after another."""

import os
import re
import shlex
import signal
import subprocess
import termios
import tty

END = re.compile(rb"\0status (\d+)\0")
# A failure inside a loop or a pipe counts too, but not SIGPIPE from a reader such as head.
PROLOGUE = """set -o pipefail
note() { local status=$?; ((status == 0 || status == 141)) || failed=$status; }
trap note ERR
"""


class Terminal:
    def __init__(self, folder, env):
        self.screen, output = os.openpty()
        tty.setraw(output)
        termios.tcsetwinsize(output, (50, 100))
        self.bash = subprocess.Popen(
            ["bash"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=env | {"NO_COLOR": "1", "PAGER": "cat", "LC_ALL": "C.UTF-8"},
            start_new_session=True,
        )
        os.close(output)
        self.type(PROLOGUE)

    def type(self, text):
        self.bash.stdin.write(text.encode())
        self.bash.stdin.flush()

    def run(self, command):
        """Returns the exit status, and what stays on the screen."""
        self.type(f"failed=0; eval {shlex.quote(command)} </dev/null; note\n")
        self.type("printf '\\0status %d\\0' $failed\n")
        seen = b""
        while not (end := END.search(seen)):
            seen += os.read(self.screen, 1 << 16)
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", seen[: end.start()].decode(errors="replace"))
        return int(end[1]), re.sub(r".*\r", "", text)

    def close(self):
        os.killpg(self.bash.pid, signal.SIGKILL)
        self.bash.communicate()
        os.close(self.screen)
