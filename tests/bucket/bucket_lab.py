"""A run in a prefix of its own, whose hubs and followers reach the store through a proxy."""

import itertools
import shutil
import uuid

import command
from cluster import wait_for
from s3_proxy import S3Proxy
from s3_store import BUCKET, environment
from sync_lab import Lab, assert_same


class BucketLab(Lab):
    def __init__(self, folder, store):
        super().__init__(folder)
        self.store = store
        self.prefix = f"team/{uuid.uuid4().hex}"
        self.front = self.new_front()
        self.numbers = itertools.count()

    @property
    def url(self):
        return f"s3://{BUCKET}/{self.prefix}"

    def new_front(self, **options):
        return self.enter_context(S3Proxy(self.store.port, **options))

    def environment(self, front=None, **more):
        return environment((front or self.front).endpoint, **more)

    def hub(self, *flags, name=None, front=None, env=None, **options):
        name = name or f"run-{next(self.numbers)}"
        env = env or self.environment(front)
        return super().hub("--bucket", self.url, *flags, name=name, env=env, **options)

    def replace(self, hub):
        """Loses the hub's host, and starts the same command on an empty folder."""
        hub.kill()
        shutil.rmtree(hub.folder)
        hub.start()

    def hub_failure(self, name="failed", env=None, url=None, listen="127.0.0.1:0"):
        line = ["hub", "--dir", self.folder / name, "--listen", listen, "--bucket", url or self.url]
        message = command.failure(*line, env=env or self.environment())
        (self.folder / f"{name}.log").write_text(message)
        return message

    def follow(self, name, url, *flags, env=None, **options):
        """A follower has no keys."""
        bare = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None} | (env or {})
        return super().follow(name, url, *flags, env=environment(None, **bare), **options)

    def followers(self, hub, names="ab", **options):
        started = [self.follow(name, hub.actor_url, **options) for name in names]
        wait_for(lambda: set(names) <= hub.followers().keys(), "the followers")
        return started

    def assert_all_reach(self, followers, number, checkpoint):
        for follower in followers:
            self.assert_reaches(follower, number, checkpoint)

    def run(self, *arguments, **options):
        return command.run(*arguments, "--bucket", self.url, env=self.environment(), **options)

    def assert_bucket_exports(self, version, checkpoint):
        out = self.folder / "exported"
        self.run("export", version, "-o", out)
        assert_same(out, checkpoint)
        shutil.rmtree(out)

    def index(self):
        return self.store.index(self.prefix)

    def parts(self):
        return self.store.sizes(f"{self.prefix}/parts/")

    def file(self, kind, number):
        files = self.index()["files"]
        return next(f for f in files if (f["kind"], f["version"]["number"]) == (kind, number))


def wait_for_bucket(hub, **fields):
    def found():
        bucket = hub.status()["bucket"]
        return bucket if fields.items() <= bucket.items() else None

    return wait_for(found, f"the bucket to have {fields}")
