"""Runs in a guest: takes commands from its serial port, each a line of JSON with a number that its reply repeats."""

import glob
import json
import subprocess
import tempfile

if __name__ == "__main__":
    with open(glob.glob("/dev/vport*")[0], "r+b", buffering=0) as port:
        port.write(b"\nnull\n")
        for line in port:
            number, script = json.loads(line)
            # A file and not a pipe, which a command's background children would hold open.
            with tempfile.TemporaryFile("w+", errors="replace") as output:
                code = subprocess.call(["sh", "-ec", script], stdout=output, stderr=output)
                output.seek(0)
                reply = json.dumps([number, code, output.read()]).encode() + b"\n"
            while reply:
                reply = reply[port.write(reply) :]
