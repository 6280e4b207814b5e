"""Headless Chromium, which runs JavaScript for tests on a page from a server of our own."""

import functools
import http.server
import json
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

PROGRAM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_FLAGS = """--headless --enable-unsafe-webgpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server""".split()
_PATIENCE = 600  # seconds
# It asks for a script, runs it, and sends the outcome with its next request.
_PAGE = """<!doctype html><link rel="icon" href="data:,"><body style="margin: 0"><script type="module">
const plain = (key, value) => ArrayBuffer.isView(value) ? Array.from(value) : value;
for (let outcome = null; ; ) {
  const response = await fetch("/next", { method: "POST", body: JSON.stringify(outcome, plain) });
  const { script, given } = await response.json();
  try {
    outcome = { value: await new (async () => {}).constructor(...Object.keys(given), script)(...Object.values(given)) };
  } catch (error) {
    outcome = { error: `${error.name}: ${error.message}` };
  }
}
</script>"""


class PageError(Exception):
    """What a script threw."""


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_POST(self):
        if (outcome := json.loads(self.rfile.read(int(self.headers["Content-Length"])))) is not None:
            self.server.outcomes.put(outcome)
        if job := self.server.jobs.get():
            self.send_response(200)
            self.end_headers()
            self.wfile.write(job)

    def log_message(self, *arguments):
        pass


class Chromium:
    """The page can fetch whatever is put in `folder`."""

    def __init__(self, *flags):
        self._scratch = Path(tempfile.mkdtemp(prefix="kernelpy-chromium-"))
        self.folder = self._scratch / "served"
        self.folder.mkdir()
        (self.folder / "index.html").write_text(_PAGE)
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, directory=self.folder))
        self._server, server.jobs, server.outcomes = server, queue.Queue(), queue.Queue()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = *_FLAGS, *flags, f"--user-data-dir={self._scratch / 'profile'}", *["--no-sandbox"] * (os.getuid() == 0)
        with (self._scratch / "log").open("wb") as log:
            command = PROGRAM, *flags, f"http://127.0.0.1:{server.server_port}/"
            self._process = subprocess.Popen(command, stdout=log, stderr=log)

    def run(self, script, **given):
        """What the body of an async function returns. Its variables, which may hold arrays, go through JSON."""
        self._server.jobs.put(json.dumps({"script": script, "given": given}, default=lambda x: x.tolist()).encode())
        for _ in range(_PATIENCE):
            try:
                outcome = self._server.outcomes.get(timeout=1)
            except queue.Empty:
                if self._process.poll() is None:
                    continue
                break
            if "error" in outcome:
                raise PageError(outcome["error"])
            return outcome.get("value")
        self._stop()
        raise RuntimeError(f"Chromium did not answer:\n{(self._scratch / 'log').read_text(errors='replace')[-2000:]}")

    def _stop(self):
        if self._process.poll() is None:
            self._process.terminate()
            self._process.wait()

    def close(self):
        self._stop()
        self._server.jobs.put(None)
        self._server.shutdown()
        self._server.server_close()
        shutil.rmtree(self._scratch, ignore_errors=True)
