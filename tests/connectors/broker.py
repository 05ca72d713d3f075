"""A Kafka broker on loopback, with a plain listener and one for SASL over TLS, and a stand-in for a schema registry."""

import json
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from database import PASSWORD


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [own.getsockname()[1] for own in sockets]
    for own in sockets:
        own.close()
    return ports


def certificate(folder: Path, name: str, subject: str = "localhost") -> Path:
    """A certificate that signs itself, with its key beside it."""
    path = folder / f"{name}.crt"
    words = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", f"/CN={subject}"]
    subprocess.run([*words, "-out", path, "-keyout", path.with_suffix(".key")], check=True, capture_output=True)
    return path


class Broker:
    def __init__(self, jars: Path, *java_flags: str) -> None:
        self.folder = Path(tempfile.mkdtemp())
        port, self.secure_port, controller = free_ports(3)
        self.address = f"127.0.0.1:{port}"
        self.certificate = certificate(self.folder, "broker")
        store = self.folder / "store.pem"
        store.write_text(self.certificate.with_suffix(".key").read_text() + self.certificate.read_text())
        login = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_test="{PASSWORD}";'
        properties = {
            "process.roles": "broker,controller",
            "node.id": "1",
            "controller.quorum.voters": f"1@127.0.0.1:{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},SASL_SSL://127.0.0.1:{self.secure_port},"
            f"CONTROLLER://127.0.0.1:{controller}",
            "advertised.listeners": f"PLAINTEXT://{self.address},SASL_SSL://localhost:{self.secure_port}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": str(store),
            "log.dirs": str(self.folder / "data"),
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": "1",
            "offsets.topic.num.partitions": "1",
            "transaction.state.log.replication.factor": "1",
            "transaction.state.log.min.isr": "1",
            "transaction.state.log.num.partitions": "1",
        }
        self.properties = self.folder / "server.properties"
        self.properties.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        self.java = ["java", "-Xmx1g", *java_flags, "-cp", f"{jars}/*"]
        formatting = ["kafka.tools.StorageTool", "format", "-t", "A" * 21 + "w", "-c", str(self.properties)]
        subprocess.run([*self.java, *formatting], check=True, capture_output=True)
        self.admin = AdminClient({"bootstrap.servers": self.address, "log_level": 0})
        self.start()

    def start(self) -> None:
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen([*self.java, "kafka.Kafka", str(self.properties)], stdout=log, stderr=log)
        while True:
            assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
            try:
                if self.admin.list_topics(timeout=1).brokers:
                    return
            except KafkaException:
                time.sleep(0.1)

    def restart(self) -> None:
        self.process.terminate()
        self.process.wait()
        self.start()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)


class Topic:
    def __init__(self, broker: Broker, partitions: int = 3, name: str = "") -> None:
        self.broker = broker
        self.name = name or f"topic-{uuid.uuid4().hex[:8]}"
        self.url = f"kafka://{broker.address}/{self.name}"
        broker.admin.create_topics([NewTopic(self.name, partitions)])[self.name].result()
        self.wait_for(partitions)

    def wait_for(self, partitions: int) -> None:
        while len(self.broker.admin.list_topics(self.name, timeout=10).topics[self.name].partitions) != partitions:
            time.sleep(0.02)

    def producer(self, **properties: Any) -> Producer:
        return Producer({"bootstrap.servers": self.broker.address, "log_level": 0, **properties})

    def send(self, records: Iterable[tuple[Any, Any]], partition: int = -1, producer: Producer | None = None) -> None:
        """Keys and values are bytes or None as they are, and anything else as JSON."""

        def encoded(part: Any) -> bytes | None:
            return part if part is None or isinstance(part, bytes) else json.dumps(part).encode()

        producer = self.producer(**{"enable.idempotence": True}) if producer is None else producer
        for key, value in records:
            while len(producer) > 90_000:
                producer.poll(0.01)
            producer.produce(self.name, encoded(value), encoded(key), partition)
        assert producer.flush(60) == 0


class Registry:
    """Answers the one request of Confluent's API that a consumer makes."""

    def __init__(self) -> None:
        schemas: list[Any] = []
        self.schemas = schemas

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                number = int(self.path.removeprefix("/schemas/ids/"))
                is_known = 1 <= number <= len(schemas)
                self.send_response(200 if is_known else 404)
                self.end_headers()
                answer = {"schema": json.dumps(schemas[number - 1])} if is_known else {"error_code": 40403}
                self.wfile.write(json.dumps(answer).encode())

            def log_message(self, *_: Any) -> None:
                pass

        self.server = HTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def frame(self, schema: Any) -> bytes:
        """The bytes that a record of this schema begins with."""
        if schema not in self.schemas:
            self.schemas.append(schema)
        return b"\0" + (self.schemas.index(schema) + 1).to_bytes(4)
