"""Runs a server of the standard library in a thread, for the length of a block."""

import threading


class ServedInThread:
    """Mix this into a `socketserver` server, before its class."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
