"""An SSH server that does nothing but run OpenSSH's sftp-server, with options that the user's name picks."""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import paramiko

port, password, keys, program, root = sys.argv[1:]
OPTIONS = {
    "plain": ["-P", "hardlink,posix-rename,fsync"],
    "reader": ["-R"],
    "logged": ["-e", "-l", "DEBUG1"],
}


class Server(paramiko.ServerInterface):
    def get_allowed_auths(self, user):
        return "password,publickey"

    def check_auth_password(self, user, given):
        is_right = given == ("a b:c/d@e?f" if user == "odd" else password)
        return paramiko.AUTH_SUCCESSFUL if is_right else paramiko.AUTH_FAILED

    def check_auth_publickey(self, user, key):
        known = [Path(keys, f"{name}.pub").read_text().split()[1] for name in ["user", "user-rsa"]]
        return paramiko.AUTH_SUCCESSFUL if key.get_base64() in known else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED


class Sftp(paramiko.SubsystemHandler):
    def start_subsystem(self, name, transport, channel):
        command = [program, "-d", root, *OPTIONS.get(transport.get_username(), [])]
        with open(f"{root}/requests", "ab") as log:
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)

        def answer():
            while reply := os.read(child.stdout.fileno(), 1 << 18):
                channel.sendall(reply)

        threading.Thread(target=answer, daemon=True).start()
        with child:
            while request := channel.recv(1 << 18):
                child.stdin.write(request)
                child.stdin.flush()


host_keys = [paramiko.PKey.from_path(f"{keys}/{name}") for name in ["ed25519", "ecdsa"]]
listener = socket.create_server(("127.0.0.1", int(port)))
while True:
    client, _ = listener.accept()
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    transport = paramiko.Transport(client)
    transport.banner_timeout = transport.handshake_timeout = 600
    for key in host_keys:
        transport.add_server_key(key)
    transport.set_subsystem_handler("sftp", Sftp)
    transport.start_server(threading.Event(), Server())
