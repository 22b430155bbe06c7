"""Mock servers on loopback: an image host with faulty routes, and a Label Studio under a subpath."""

import base64
import threading
import time
from contextlib import contextmanager

from flask import Flask, Response, redirect, request
from werkzeug.serving import make_server

from tests.support import synthetic_image

LEGACY_TOKEN, PERSONAL_TOKEN = "0123456789abcdef0123456789abcdef01234567", "header.refresh.signature"
UPSTREAM_BODY = "upstream-response-body"


@contextmanager
def serve_app(app):
    """Serve a Flask app. `app.url` is its base URL, and `app.seen` lists each request's path and Authorization."""
    app.seen = []
    app.before_request(lambda: app.seen.append((request.full_path.rstrip("?"), request.headers.get("Authorization"))))
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    app.url = f"http://127.0.0.1:{server.port}"
    try:
        yield app
    finally:
        server.shutdown()


def serve_images():
    app = Flask("images")
    app.files = {"scene.png": synthetic_image.encode_image()}

    @app.after_request
    def allow_cross_origin(response):
        response.access_control_allow_origin = "*"
        return response

    def stream_slowly():
        for _ in range(20):
            time.sleep(0.1)
            yield b"x"

    def stream_partial_file(delay_seconds):
        yield app.files["scene.png"][:5000]
        time.sleep(delay_seconds)

    def send_truncated_file():
        return Response(stream_partial_file(float(request.args.get("stall", 0))), headers={"Content-Length": 9000})

    app.add_url_rule("/half", "half", send_truncated_file)
    app.add_url_rule("/silent", "silent", lambda: time.sleep(5) or "")
    app.add_url_rule("/<name>", "file", lambda name: app.files.get(name, (UPSTREAM_BODY, f"404 {UPSTREAM_BODY}")))
    app.add_url_rule("/go", "go", lambda: redirect(request.args.get("to", "/go")))
    app.add_url_rule("/slow", "slow", lambda: Response(stream_slowly()))
    app.add_url_rule("/endless", "endless", lambda: Response(bytes(1 << 16) for _ in range(1000)))
    return serve_app(app)


def serve_label_studio_under_subpath(image_server):
    app = Flask("studio")
    app.access = "first"

    @app.before_request
    def check_authorization():
        allowed = (f"Token {LEGACY_TOKEN}", f"Bearer {app.access}")
        if request.endpoint != "refresh_token" and request.headers.get("Authorization") not in allowed:
            return UPSTREAM_BODY, 401

    @app.post("/labeling/api/token/refresh")
    def refresh_token():
        return {"access": app.access} if request.json["refresh"] == PERSONAL_TOKEN else (UPSTREAM_BODY, 401)

    @app.get("/labeling/data/<path:name>")
    def send_file(name):
        return (UPSTREAM_BODY, 403) if "private" in request.full_path else synthetic_image.encode_image()

    @app.get("/labeling/tasks/7/presign/")
    def resolve_storage_uri():
        assert base64.urlsafe_b64decode(request.args["fileuri"]) == b"s3://bucket/a b.png"
        return redirect(f"{image_server.url}/scene.png?signature=1", 303)

    return serve_app(app)
