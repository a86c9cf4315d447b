"""The management UI in headless Chromium."""

import json
import os
import re
import socket
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import amqp
import pytest
from playwright.sync_api import expect

from harness.broker import HOST, PASSWORD, USER, Broker
from harness.browser import launch_chromium
from harness.ui import Ui

# Contains HTML markup, mixed scripts and text directions, and URL metacharacters.
SPECIAL_NAME = "<img src=x onerror=alert(1)>\"'&amp; 日本語 שלום/%2F?#"


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def logged_out_ui(browser, broker):
    """The UI at its login page. Teardown asserts that no script error or CSP violation occurred."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        errors = []
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", lambda message: errors.extend(get_unexpected_errors(message)))
        ui = Ui(page, broker)
        page.on(
            "request", lambda request: request.url.startswith(ui.url) or errors.append(request.url)
        )
        ui.open_url()
        yield ui
        assert errors == []


def get_unexpected_errors(message):
    """Ignores the API's 4xx responses, which Chromium logs, such as the 401 before login."""
    is_client_error = "/api/" in message.location["url"] and "status of 4" in message.text
    return [message.text] if message.type == "error" and not is_client_error else []


@pytest.fixture
def ui(logged_out_ui):
    logged_out_ui.log_in()
    expect(logged_out_ui.title).to_have_text("Overview")
    return logged_out_ui


@pytest.fixture
def channel(broker):
    with amqp.Connection(f"{HOST}:{broker.ports['amqp']}", USER, PASSWORD) as connection:
        yield connection.channel()


@pytest.fixture(params=["plain", SPECIAL_NAME], ids=["plain", "special"])
def name_suffix(request):
    return request.param


def add_resource(ui, kind, name, fields=None, arguments=None):
    ui.open_menu_item(f"{kind.title()}s")
    ui.submit_dialog(
        f"Add {kind}", "Add", {"Name": name, **(fields or {})}, ("Argument", arguments or {})
    )
    expect(ui.title).to_contain_text(name)


def bind_from_exchange(ui, exchange, key):
    ui.click_link("Bindings")
    ui.submit_dialog(
        "Bind from an exchange", "Bind", {"From exchange": exchange, "Routing key": key}
    )
    expect(ui.get_rows().get_by_role("link", name=exchange, exact=True)).to_be_visible()


def test_a_message_is_traced_from_mqtt_through_a_dead_letter_to_an_ack(
    ui, channel, connect, name_suffix, key
):
    work_queue, dead_letter_queue, dead_letter_exchange = (
        f"work {name_suffix}",
        f"dead {name_suffix}",
        f"dlx {name_suffix}",
    )
    add_resource(ui, "exchange", dead_letter_exchange, {"Type": "fanout"})
    add_resource(ui, "queue", dead_letter_queue)
    bind_from_exchange(ui, dead_letter_exchange, name_suffix)
    add_resource(
        ui, "queue", work_queue, arguments={"x-dead-letter-exchange": dead_letter_exchange}
    )
    bind_from_exchange(ui, "amq.topic", key)

    expect(ui.get_statistic("Ready")).to_have_text("0")
    ui.submit_dialog(
        "Publish",
        "Publish",
        {"Body": f"rejected body {name_suffix}"},
        ("Header", {name_suffix: name_suffix}),
    )
    expect(ui.get_statistic("Ready")).to_have_text("1")
    channel.basic_reject(channel.basic_get(work_queue).delivery_tag, requeue=False)
    expect(ui.get_statistic("Ready")).to_have_text("0")

    ui.click_link("Trace")
    ui.fill_fields(ui.page, {"Show bodies": True})
    ui.click_button("Start trace")
    expect(ui.page.get_by_text("Tracing", exact=True)).to_be_visible()
    connect("mqtt").publish(key, f"reading {name_suffix}".encode())
    channel.basic_ack(channel.basic_get(work_queue).delivery_tag)
    trace = ui.page.get_by_role("article")
    expect(trace.locator("li b")).to_have_text(["Published", "Delivered", "Acked"])
    expect(trace.locator("li .badge")).to_have_text(["MQTT", "AMQP", "AMQP"])
    expect(trace).to_contain_text(f"reading {name_suffix}")

    ui.open_menu_item("Queues")
    ui.click_link(dead_letter_queue)
    ui.click_link("Messages")
    expect(ui.get_rows()).to_contain_text(f"rejected in {work_queue}")
    ui.click_button("View")
    expect(ui.dialog.locator("pre")).to_have_text(f"rejected body {name_suffix}")
    expect(ui.dialog).to_contain_text(f"{name_suffix}: {name_suffix}")
    ui.click_button("Close", ui.dialog)
    ui.submit_dialog("Replay", "Replay")
    expect(ui.get_statistic("Ready")).to_have_text("0")
    assert (
        channel.basic_get(work_queue, no_ack=True).body == f"rejected body {name_suffix}".encode()
    )

    ui.click_link("Bindings")
    ui.submit_dialog("Unbind", "Unbind")
    expect(ui.get_rows().get_by_role("link")).to_have_text(["default exchange"])


def test_a_held_message_is_cancelled_and_another_released(ui, channel, name_suffix):
    delayed_exchange, target_queue = f"later {name_suffix}", f"due {name_suffix}"
    channel.queue_declare(target_queue)
    add_resource(
        ui,
        "exchange",
        delayed_exchange,
        {"Type": "x-delayed-message"},
        {"x-delayed-type": "fanout"},
    )
    ui.submit_dialog("Add binding", "Bind", {"Name": target_queue})
    for body in (f"cancelled {name_suffix}", f"released {name_suffix}"):
        ui.submit_dialog("Publish", "Publish", {"Body": body}, ("Header", {"x-delay": "3600000"}))

    ui.open_menu_item("Held messages")
    ui.click_link(delayed_exchange)
    expect(ui.get_rows()).to_have_count(2)
    ui.submit_dialog(
        "Cancel delivery", "Cancel delivery", within=ui.get_rows(f"cancelled {name_suffix}")
    )
    expect(ui.get_rows()).to_have_count(1)
    ui.submit_dialog("Release", "Release")

    expect(ui.page.get_by_text("No message is being held")).to_be_visible()
    assert channel.basic_get(target_queue, no_ack=True).body == f"released {name_suffix}".encode()
    assert channel.basic_get(target_queue) is None


def test_explain_highlights_the_route_and_publishes_nothing(ui, channel, key):
    matched_queue, unmatched_queue = f"hit {SPECIAL_NAME}", f"miss {SPECIAL_NAME}"
    for queue, pattern in ((matched_queue, key), (unmatched_queue, f"{key}.other")):
        channel.queue_declare(queue, exclusive=True)
        channel.queue_bind(queue, "amq.topic", pattern)

    ui.open_menu_item("Topology")
    ui.page.get_by_role("radio", name="MQTT").check()
    ui.fill_fields(ui.page, {"Topic": key.replace(".", "/")})
    ui.click_button("Explain")

    highlighted = ui.page.locator(".graph-node.highlighted strong")
    expect(highlighted).to_have_text(["amq.topic", matched_queue])
    expect(
        ui.page.locator(".graph-node:not(.highlighted)", has_text=unmatched_queue)
    ).to_be_visible()
    ui.page.reload()
    expect(highlighted).to_have_text(["amq.topic", matched_queue])
    assert channel.basic_get(matched_queue) is None


def test_any_name_can_be_opened_and_is_deleted_only_when_confirmed(ui, channel):
    displayed_names = {".": ".", "..": "..", "...": "...", "a\u202eb\x1b": r"a\u{202e}b\u{1b}"}
    for name in displayed_names:
        channel.queue_declare(name, auto_delete=False)
    ui.open_menu_item("Queues")

    for name, text in displayed_names.items():
        ui.click_link(text)
        expect(ui.title).to_have_text(text)
        ui.click_button("Delete")
        ui.page.keyboard.press("Enter")
        expect(ui.dialog).to_have_count(0)
        channel.queue_declare(name, passive=True)

        ui.submit_dialog("Delete", "Delete")
        assert name not in [queue["name"] for queue in ui.call_api("GET", "queues")]


def test_a_list_is_searched_paged_and_updated_without_losing_the_focus(ui, channel):
    for number in range(60):
        channel.queue_declare(f"many-{number:02}", exclusive=True)
    ui.open_menu_item("Queues")
    ui.page.keyboard.press("/")
    ui.page.keyboard.type("many-")
    expect(ui.page.get_by_text("50 of 60")).to_be_visible()
    ui.click_button("Next")
    ui.page.reload()
    expect(ui.get_rows()).to_have_count(10)

    ui.click_button("Ready")
    expect(ui.get_rows()).to_have_count(50)
    queue_link = ui.page.get_by_role("link", name="many-30")
    queue_link.focus()
    queue_link.select_text()
    channel.basic_publish(amqp.Message("first"), routing_key="many-30")

    expect(ui.get_rows().first).to_contain_text("many-30")
    expect(queue_link).to_be_focused()
    assert ui.page.evaluate("getSelection().toString()") == "many-30"


def test_messages_are_browsed_at_any_depth_and_moved(ui, channel):
    for queue in ("deep", "aside"):
        channel.queue_declare(queue)
    headers = {"id": 2**63 - 1, "x-death": "not what the broker writes"}
    for number in range(1, 121):
        message = amqp.Message(f"number {number}", application_headers=headers)
        channel.basic_publish(message, routing_key="deep")
    channel.queue_declare("deep", passive=True)

    ui.open_url("queue", name="deep", tab="messages", offset=119)
    ui.click_button("View")
    expect(ui.dialog).to_contain_text("id: 9223372036854775807")
    ui.click_button("Close", ui.dialog)
    ui.submit_dialog("Move", "Move", {"To queue": "aside"})

    assert channel.basic_get("aside", no_ack=True).body == "number 120"
    ui.submit_dialog("Purge", "Purge")
    expect(ui.get_statistic("Ready")).to_have_text("0")


def test_retained_messages_sessions_and_connections_are_listed_and_removed(ui, connect):
    ui.open_url("publish", mqtt_topic="shed/<b>温度</b>")
    ui.fill_fields(ui.page, {"Body": "21", "Retain": True})
    ui.click_button("Publish")
    expect(ui.page.get_by_role("link", name="Explain its route")).to_be_visible()
    ui.open_menu_item("Retained")
    ui.submit_dialog("Delete", "Delete", within=ui.get_rows("shed/<b>温度</b>"))
    expect(ui.page.get_by_text("No retained messages")).to_be_visible()

    connect("mqtt").subscribe("barn.*")
    ui.open_menu_item("Sessions")
    ui.submit_dialog("Delete", "Delete", within=ui.get_rows("barn/+"))
    expect(ui.page.get_by_text("No MQTT sessions")).to_be_visible()

    connect("stomp")
    ui.open_menu_item("Connections")
    ui.get_rows("STOMP").get_by_role("link").click()
    ui.submit_dialog("Close connection", "Close connection")
    expect(ui.page.get_by_text("No client is connected")).to_be_visible()


def test_a_vhost_is_set_up_exported_deleted_and_imported(ui):
    vhost, user = f"site {SPECIAL_NAME}", f"worker {SPECIAL_NAME}"
    add_resource(ui, "vhost", vhost)
    ui.submit_dialog("Set limits", "Save", {"Queues": "7"})
    add_resource(ui, "user", user, {"Password": "secret"})
    ui.submit_dialog("Set permissions", "Save", {"Vhost": vhost, "Write": "^jobs"})
    ui.submit_dialog("Set topic permissions", "Save", {"Vhost": vhost, "Read": "^news"})
    ui.open_menu_item("Policies")
    fields = {"Name": SPECIAL_NAME, "Vhost": vhost, "Pattern": "^jobs"}
    ui.submit_dialog("Add policy", "Save", fields, ("Setting", {"max-length": "5"}))

    ui.open_menu_item("Topology")
    expect(ui.page.get_by_label("Show vhost")).to_have_value("/")
    ui.fill_fields(ui.page, {"Show vhost": vhost})
    expect(ui.page.get_by_text("Nothing to draw yet")).to_be_visible()

    ui.open_url("definitions")
    with ui.page.expect_download() as download:
        ui.click_button("Download")
    file = Path(download.value.path())
    policies = json.loads(file.read_bytes())["policies"]
    assert [policy["definition"] for policy in policies if policy["vhost"] == vhost] == [
        {"max-length": 5}
    ]
    ui.open_url("vhost", name=vhost)
    ui.submit_dialog("Delete", "Delete")
    ui.open_menu_item("Definitions")
    ui.page.get_by_label("File").set_input_files(file)
    ui.submit_dialog("Import", "Import")

    ui.open_url("vhost", name=vhost)
    expect(ui.get_rows(user)).to_contain_text(["^jobs", "^news"])
    expect(ui.page.get_by_role("region", name="Limits")).to_contain_text(re.compile(r"Queues\s*7"))
    ui.call_api("DELETE", f"vhosts/{quote(vhost, safe='')}")


def test_editing_tags_keeps_the_password(ui):
    ui.call_api("PUT", "users/edited", {"password": "secret", "tags": ""})
    expected_hash = ui.call_api("GET", "users/edited")["password_hash"]
    ui.open_url("user", name="edited")
    ui.submit_dialog("Edit", "Save", {"monitoring": True})
    user = ui.call_api("GET", "users/edited")
    assert (user["tags"], user["password_hash"]) == (["monitoring"], expected_hash)
    ui.call_api("DELETE", "users/edited")


def test_deletion_protection_is_enabled_and_disabled(ui):
    add_resource(ui, "vhost", "protected")
    for is_protected in (True, False):
        details = ui.page.get_by_role("region", name="Details")
        ui.submit_dialog("Edit", "Save", {"Deletion protection": is_protected}, within=details)
        assert ui.call_api("GET", "vhosts/protected")["protected_from_deletion"] == is_protected
        state = "on" if is_protected else "off"
        expect(details).to_contain_text(re.compile(rf"protection\s*{state}"))
    ui.call_api("DELETE", "vhosts/protected")


def test_an_api_error_is_shown_in_the_form_and_an_alarm_on_every_page(ui):
    ui.open_menu_item("Queues")
    ui.click_button("Add queue")
    ui.fill_fields(ui.dialog, {"Name": "refused"})
    ui.add_rows(ui.dialog, "Argument", {"x-message-ttl": "soon"})
    ui.click_button("Add", ui.dialog)
    expect(ui.dialog.get_by_role("alert")).to_contain_text("x-message-ttl")
    ui.page.keyboard.press("Escape")

    node = ui.call_api("GET", "nodes")[0]
    ui.call_api("PUT", f"nodes/{node['name']}/limits", {"disk_free_bytes": 2**60})
    try:
        expect(ui.page.get_by_role("alert")).to_contain_text("Disk alarm")
    finally:
        ui.call_api(
            "PUT", f"nodes/{node['name']}/limits", {"disk_free_bytes": node["disk_free_limit"]}
        )


def test_logging_in_preserves_the_url_and_logging_out_ends_the_session(logged_out_ui):
    logged_out_ui.open_url("exchange", name="")
    logged_out_ui.log_in(password="wrong")
    expect(logged_out_ui.page.get_by_role("alert")).to_contain_text("refused")
    logged_out_ui.log_in()
    expect(logged_out_ui.title).to_have_text("default exchange")

    logged_out_ui.click_button("Log out")
    expect(logged_out_ui.page.get_by_label("Password")).to_be_visible()
    logged_out_ui.page.reload()
    expect(logged_out_ui.page.get_by_label("Password")).to_be_visible()


@pytest.mark.parametrize(
    ("tag", "last_page", "charts"),
    [("management", "Retained", 3), ("policymaker", "Policies", 3), ("monitoring", "Retained", 6)],
)
def test_menu_lists_the_pages_that_the_user_tag_allows(ui, tag, last_page, charts):
    ui.call_api("PUT", f"users/{tag}", {"password": "secret", "tags": [tag]})
    ui.call_api(
        "PUT", f"permissions/%2F/{tag}", dict.fromkeys(["configure", "write", "read"], ".*")
    )
    ui.click_button("Log out")
    ui.log_in(tag, "secret")

    expect(ui.page.get_by_role("img", name="over time")).to_have_count(charts)
    expect(ui.get_menu_links().last).to_have_text(last_page)
    for label in ui.get_menu_links().all_inner_texts():
        ui.open_menu_item(label)
        expect(ui.title).to_contain_text(label, ignore_case=True)
    ui.open_url("users")
    expect(ui.title).to_have_text("Not allowed")


def test_another_page_can_neither_frame_the_ui_nor_use_its_cookie(ui):
    class FramingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<iframe src="{ui.url}"></iframe>'.encode())

    # Another port on the same host is the strictest case, because cookies ignore the port.
    with ThreadingHTTPServer((HOST, 0), FramingHandler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        with closing(ui.page.context.new_page()) as other:
            with other.expect_console_message(lambda message: "frame-ancestors" in message.text):
                other.goto(f"http://{HOST}:{site.server_port}/")
            with other.expect_response(f"{ui.url}api/whoami") as response_info:
                options = {"mode": "no-cors", "credentials": "include"}
                fetch = "([url, options]) => void fetch(url, options).catch(() => {})"
                other.evaluate(fetch, [f"{ui.url}api/whoami", options])
            assert response_info.value.status == 403
        site.shutdown()


class TestCluster:
    @pytest.fixture
    def nodes(self, monkeypatch, tmp_path):
        """The nodes `n0` to `n2`, keyed by name. A test that stops a node must remove it."""
        with socket.create_server((HOST, 0)) as listener:
            seed_address = f"{HOST}:{listener.getsockname()[1]}"
        monkeypatch.setenv("TRIVIUM_CLUSTER_SECRET", "a secret of the tests' own")
        monkeypatch.setenv("TRIVIUM_JOIN", seed_address)
        nodes = {}
        with ExitStack() as cleanup:
            for name in ["n0", "n1", "n2"]:
                monkeypatch.setenv("TRIVIUM_NODE_NAME", name)
                monkeypatch.setenv("TRIVIUM_CLUSTER", f"{HOST}:0" if nodes else seed_address)
                nodes[name] = Broker(os.environ["TRIVIUM_BIN"], tmp_path / name)
                cleanup.callback(lambda name=name: name in nodes and nodes[name].close())
            yield nodes

    @pytest.fixture
    def broker(self, nodes):
        return nodes["n0"]

    def test_a_node_is_drained_revived_and_forgotten(self, ui, nodes):
        ui.open_menu_item("Cluster")
        rows = ui.page.get_by_role("region", name="Nodes").locator("tbody tr")
        last_row = rows.filter(has_text="n2")
        replica_count = last_row.get_by_role("cell").nth(3)
        expect(replica_count).to_have_text("24")
        ui.submit_dialog("Drain", "Drain", within=last_row)
        expect(replica_count).to_have_text("0")
        ui.submit_dialog("Revive", "Revive", within=last_row)
        expect(replica_count).to_have_text("24")
        expect(ui.get_statistic("Moving")).to_have_text("0")
        nodes.pop("n2").close()
        expect(last_row).to_contain_text("down")
        ui.submit_dialog("Forget", "Forget", within=last_row)
        expect(rows).to_have_count(2)

    def test_remote_clients_and_node_failures_are_shown(self, ui, nodes):
        with amqp.Connection(f"{HOST}:{nodes['n1'].ports['amqp']}", USER, PASSWORD) as connection:
            connection.channel().queue_declare("own", exclusive=True)
            for page in ["Connections", "Queues"]:
                ui.open_menu_item(page)
                expect(ui.get_rows().get_by_role("cell", name="n1", exact=True)).to_be_visible()
        nodes.pop("n1").close()
        expect(ui.page.get_by_text("No response from n1")).to_be_visible()
        nodes.pop("n2").close()
        expect(ui.page.get_by_role("alert")).to_contain_text("No majority")
