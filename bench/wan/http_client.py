"""Fetches the start of a file repeatedly on one connection, and prints the seconds each took.

usage: http_client.py HOST:PORT BYTES ROUNDS IDLE_SECONDS
"""

import http.client
import sys
import time


def main(server: str, size: int, rounds: int, idle: float) -> None:
    connection = http.client.HTTPConnection(server, timeout=60)
    for done in range(rounds):
        time.sleep(idle if done else 0)
        began = time.monotonic()
        connection.request("GET", "/", headers={"Range": f"bytes=0-{size - 1}"})
        if len(connection.getresponse().read()) != size:
            sys.exit("the server did not send the file")
        print(time.monotonic() - began)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
