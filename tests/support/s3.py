"""moto's S3 server, as a process of its own."""

import re
import sys

import boto3

from support.shell import Background

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "a-secret-for-testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_MAX_ATTEMPTS": "1",
}
COMMAND = [sys.executable, "-u", "-m", "moto.server", "--host=127.0.0.1"]


class S3:
    def __init__(self, folder):
        self._server = Background([*COMMAND, "--port=0"], folder / "moto.txt")

    def __enter__(self):
        self._server.wait_for("Running on")
        self.url = re.search(r"Running on (http://[\d.:]+)", self._server.output)[1]
        self.env = CREDENTIALS | {"AWS_ENDPOINT_URL": self.url}
        keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing", "region_name": "us-east-1"}
        self.client = boto3.client("s3", endpoint_url=self.url, **keys)
        return self

    def __exit__(self, *exception):
        self._server.process.kill()
        self._server.process.wait()

    def buckets(self):
        return [bucket["Name"] for bucket in self.client.list_buckets()["Buckets"]]

    def keys(self, bucket):
        return [entry["Key"] for entry in self.client.list_objects_v2(Bucket=bucket).get("Contents", [])]
