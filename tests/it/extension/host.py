"""Loads the extension in argv[1], then answers each line of Python with its value as JSON."""

import json
import os
import sqlite3
import sys
import threading

loader = sqlite3.connect(":memory:")
loader.enable_load_extension(True)
loader.load_extension(sys.argv[1])
loader.close()
connections = {}


def connect(name, uri):
    connections[name] = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)


def close(name):
    connections.pop(name).close()


def run(name, sql):
    rows = connections[name].execute(sql).fetchall()
    return "\n".join("|".join(map(str, row)) for row in rows)


def in_child(work):
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.write(writing, answer(work).encode())
        for name in list(connections):
            close(name)
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        result = json.load(pipe)
    assert os.wait()[1] == 0
    return result


def in_threads(count, work):
    results = []
    threads = [threading.Thread(target=lambda n=n: results.append(work(n))) for n in range(count)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    return results


def answer(work):
    try:
        return json.dumps({"value": work()})
    except (sqlite3.Error, MemoryError) as error:
        return json.dumps({"error": f"{type(error).__name__}: {error}"})


for line in sys.stdin:
    print(answer(lambda line=line: eval(line)), flush=True)
