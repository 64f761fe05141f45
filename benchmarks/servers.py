"""Starts a server for a benchmark, and speaks Jupyter's messages to it."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

TOKEN = uuid.uuid4().hex


@contextlib.contextmanager
def serving(*words, cwd, env=None):
    """Runs a module, and gives its process and the address that it prints."""
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", *words]
        process = subprocess.Popen(command, cwd=cwd, env=env, stdout=log, stderr=log)
        try:
            while not (
                found := re.search(
                    r"(http://127\.0\.0\.1:[1-9]\d*)/", said := Path(log.name).read_text()
                )
            ):
                assert process.poll() is None, said
                time.sleep(0.05)
            yield process, found[1]
        finally:
            process.terminate()
            process.wait()


def channels(url, kernel):
    return f"ws{url[4:]}/api/kernels/{kernel}/channels?token={TOKEN}&session_id={uuid.uuid4().hex}"


def execute_request(code):
    """Its id, and its frame."""
    header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "b"}
    header |= {"username": "", "version": "5.3", "date": "2026-01-01T00:00:00Z"}
    message = {"channel": "shell", "header": header, "parent_header": {}, "metadata": {}}
    return header["msg_id"], json.dumps({**message, "content": {"code": code, "silent": False}})
