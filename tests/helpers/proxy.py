"""A TCP proxy on loopback that counts bytes, and can hold them back or cut its connections."""

import contextlib
import math
import select
import socket
import threading

from cluster import wait_for


class Link:
    """One connection. `down` counts bytes towards the client, and `up` those towards the server."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.down = self.up = 0
        self.stalled = self.closed = False


class Proxy(contextlib.AbstractContextManager):
    """Once `down` reaches `limit`, or `up` reaches `up_limit`, nothing more passes that way."""

    def __init__(self, port=None):
        self.target = port
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.links = []
        self.limit = self.up_limit = math.inf
        # Connections beyond this many are closed at once.
        self.most_links = math.inf
        # Connections beyond this many are accepted, and then carry nothing.
        self.stalls_from = math.inf
        self.closing = False
        self.threads = [threading.Thread(target=self.accept)]
        self.threads[0].start()

    @property
    def down(self):
        return sum(link.down for link in self.links)

    @property
    def up(self):
        return sum(link.up for link in self.links)

    def open_links(self):
        return [link for link in self.links if not link.closed]

    def url(self, url_file):
        """A hub's URL, with this proxy's address in it."""
        return url_file.read_text().strip().replace(f":{self.target}/", f":{self.port}/")

    def wait_until_held(self):
        wait_for(lambda: self.down >= self.limit or self.up >= self.up_limit, "the proxy's limit")

    def release(self):
        self.limit = self.up_limit = self.stalls_from = math.inf
        for link in self.links:
            link.stalled = False

    def cut(self):
        for link in self.open_links():
            link.closed = True

    def accept(self):
        while not self.closing:
            if not select.select([self.listener], [], [], 0.05)[0]:
                continue
            client = self.listener.accept()[0]
            if len(self.links) >= self.most_links:
                client.close()
                continue
            try:
                link = Link(client, socket.create_connection(("127.0.0.1", self.target)))
            except OSError:
                client.close()
                continue
            link.stalled = len(self.links) >= self.stalls_from
            self.links.append(link)
            self.threads.append(threading.Thread(target=self.carry, args=(link,)))
            self.threads[-1].start()

    def carry(self, link):
        with link.client, link.server, contextlib.suppress(OSError):
            for end in (link.client, link.server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                end.settimeout(30)
            while not (link.closed or self.closing) and self.carry_some(link):
                pass
        link.closed = True

    def carry_some(self, link):
        ends = [link.client] * (self.up < self.up_limit) + [link.server] * (self.down < self.limit)
        for end in select.select([] if link.stalled else ends, [], [], 0.02)[0]:
            if link.stalled:
                break
            data = end.recv(32768)
            if not data:
                return False
            if end is link.server:
                link.client.sendall(data)
                link.down += len(data)
            else:
                link.server.sendall(data)
                link.up += len(data)
        return True

    def __exit__(self, *exception):
        self.closing = True
        for thread in self.threads:
            thread.join()
        self.listener.close()
