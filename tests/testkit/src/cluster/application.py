"""The application of a cluster: it commits rows, asks for each to be acknowledged, and records both.

Usage: application.py NAME JOURNAL SOCKET PACE DB. With a PACE of 0 it idles after its first row.
"""

import os
import signal
import socket
import sqlite3
import sys
import time

name, journal, control, pace, path = sys.argv[1:]
run = f"{name} {os.getpid()} {os.urandom(4).hex()}"
journal = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
db = sqlite3.connect(path, isolation_level=None, timeout=120)


def record(event, number):
    os.write(journal, f"{event} {time.time()} {run} {number}\n".encode())


def commit(number):
    db.execute("INSERT INTO told VALUES (?)", [f"{run} {number}"])
    record("committed", number)


def is_acknowledged():
    body = f'{{"path": "{path}", "wait": true, "timeout": 120}}'
    head = f"POST /sync HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n"
    try:
        with socket.socket(socket.AF_UNIX) as stream:
            stream.connect(control)
            stream.sendall((head + body).encode())
            return stream.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
    except OSError:
        return False


def is_asked_to_end():
    return signal.SIGTERM in signal.sigpending()


db.execute("PRAGMA journal_mode = WAL")
db.execute("CREATE TABLE IF NOT EXISTS told(token TEXT)")
number, is_due = 0, True
while not is_asked_to_end():
    if is_due:
        number += 1
        commit(number)
        if is_acknowledged():
            record("acknowledged", number)
            is_due = float(pace) > 0
    time.sleep(float(pace) or 0.02)
# Nobody asks for this one, and a hand-over must not lose it.
commit(number + 1)
