"""A program that writes every packet on an interface to a file. It takes the interface's name and the file."""

import socket
import sys
from pathlib import Path

_ALL_PROTOCOLS = 3
_SO_RCVBUFFORCE = 33

if __name__ == "__main__":
    interface, file = sys.argv[1:]
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as packets, Path(file).open("wb", buffering=0) as capture:
        packets.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 2**25)  # A busy machine then drops no packet.
        packets.bind((interface, _ALL_PROTOCOLS))
        print("capturing", flush=True)
        while True:
            capture.write(packets.recv(2**17))
