"""The ways in which an operator looks at a job."""

import json
import os
import subprocess
import urllib.request
from html.parser import HTMLParser

from prometheus_client.parser import text_string_to_metric_families

from tests.harness.machine import TIMEOUT, tool

HOSTILE = "<img src=x>\"'&[bold]é"


def phalanx(*arguments, **env):
    command = [tool("phalanx"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, env=os.environ | env)


def status(job, *flags, **env):
    return phalanx("status", "--rdzv-endpoint", job.endpoint, "--rdzv-id", job.id, *flags, **env)


def watch(job, *flags):
    command = [tool("phalanx"), "status", "--watch", "--rdzv-endpoint", job.endpoint, "--rdzv-id", job.id, *flags]
    return job.launch("watch", command)


def json_lines(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def scrape(port):
    """Values by name and labels."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=TIMEOUT) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def count(self, kind):
        return sum(kind in attributes.get("class", "").split() for _, attributes in self.elements)

    def assert_inert(self):
        assert not {tag for tag, _ in self.elements} & {"script", "img", "link", "iframe", "svg"}
        for _, attributes in self.elements:
            assert attributes.keys() <= {
                *("class", "id", "title", "style", "href", "lang", "charset", "name", "content", "http-equiv")
            }
            assert attributes.get("href", "#").startswith("#")
        assert "url(" not in self.text and "@import" not in self.text
