"""What other programs get out of the same link."""

import json
import statistics
import sys
from pathlib import Path

from lab import Host, wait_for

IPERF_PORT, HTTP_PORT = 5201, 8080
IPERF_RAMP_SECONDS, IPERF_SECONDS = 2, 3
NGINX_CONFIG = """
daemon off; master_process off; user root; pid {folder}/nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off; sendfile on;
    client_body_temp_path {folder}/nginx; proxy_temp_path {folder}/nginx;
    fastcgi_temp_path {folder}/nginx; uwsgi_temp_path {folder}/nginx;
    scgi_temp_path {folder}/nginx;
    server {{
        listen {listen}; root {file.parent};
        location = / {{ try_files /{file.name} =404; }}
    }}
}}
"""


def iperf_rate(sender: Host, receiver: Host, streams: int, congestion: str) -> float:
    """Bits a second at the receiver, once the streams have got up to speed."""
    server = sender.start("iperf3", "iperf3", "--server", "--bind", sender.address)
    wait_for(lambda: sender.listens_on(IPERF_PORT), "iperf3")
    output = receiver.run(
        *("iperf3", "--json", "--client", sender.address, "--reverse", "--parallel", streams),
        *("--congestion", congestion, "--time", IPERF_RAMP_SECONDS + IPERF_SECONDS),
    )
    server.kill()
    steady = [interval["sum"] for interval in json.loads(output)["intervals"][IPERF_RAMP_SECONDS:]]
    return float(8 * sum(s["bytes"] for s in steady) / sum(s["seconds"] for s in steady))


def http_seconds(
    sender: Host, receiver: Host, file: Path, size: int, rounds: int, idle: float
) -> float:
    """The median time for nginx to send a file's first bytes, after once to warm up."""
    listen, config = f"{sender.address}:{HTTP_PORT}", sender.lab.folder / "nginx.conf"
    config.write_text(NGINX_CONFIG.format(folder=config.parent, listen=listen, file=file))
    server = sender.start("nginx", "nginx", "-e", "stderr", "-c", config)
    wait_for(lambda: sender.listens_on(HTTP_PORT), "nginx")
    client = Path(__file__).with_name("http_client.py")
    output = receiver.run(sys.executable, client, listen, size, 1 + rounds, idle)
    server.kill()
    return statistics.median_high(map(float, output.split()[1:]))
