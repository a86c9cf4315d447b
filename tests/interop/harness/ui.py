"""A page object for the management UI, which locates elements by their visible labels."""

from urllib.parse import urlencode

from playwright.sync_api import expect

from .broker import HOST, PASSWORD, USER


class Ui:
    def __init__(self, page, broker):
        self.page = page
        self.url = f"http://{HOST}:{broker.ports['http']}/"
        self.dialog = page.get_by_role("dialog")
        self.title = page.get_by_role("heading", level=1)
        self._menu = page.get_by_role("navigation", name="Pages")

    def open_url(self, page="", **parameters):
        self.page.goto(f"{self.url}#/{page}?{urlencode(parameters)}")
        self.wait_for_page()

    def wait_for_page(self):
        """Waits until the page that the URL selects has replaced the previous page."""
        self.page.evaluate("new Promise((done) => setTimeout(done))")
        expect(self.page.locator("main:not([aria-busy]) h1")).to_be_visible()

    def log_in(self, user=USER, password=PASSWORD):
        self.fill_fields(self.page, {"Username": user, "Password": password})
        self.click_button("Log in")

    def open_menu_item(self, label):
        self.click_link(label, self._menu)

    def click_link(self, label, within=None):
        (within or self.page.locator("main")).get_by_role("link", name=label, exact=True).click()
        self.wait_for_page()

    def get_menu_links(self):
        return self._menu.get_by_role("link")

    def click_button(self, label, within=None):
        (within or self.page).get_by_role("button", name=label, exact=True).click()

    def submit_dialog(self, button, action, fields=None, table=None, within=None):
        """Opens, fills in and submits a dialog. `table` is a row label and a dict of rows."""
        self.click_button(button, within)
        self.fill_fields(self.dialog, fields or {})
        if table:
            self.add_rows(self.dialog, *table)
        self.click_button(action, self.dialog)
        expect(self.dialog).to_have_count(0)
        self.wait_for_page()

    def fill_fields(self, within, fields):
        for label, value in fields.items():
            if isinstance(value, bool):
                within.get_by_label(label).set_checked(value)
                continue
            control = within.get_by_label(label, exact=True)
            if control.evaluate("(control) => control.localName") == "select":
                control.select_option(value)
            else:
                control.fill(value)

    def add_rows(self, within, row_label, rows):
        for name, value in rows.items():
            self.click_button(f"+ Add {row_label.lower()}", within)
            within.get_by_label(f"{row_label} name").last.fill(name)
            within.get_by_label(f"{row_label} value").last.fill(value)

    def get_statistic(self, label):
        return self.page.get_by_role("group", name=label, exact=True).locator("dd").first

    def get_rows(self, text=None):
        return self.page.locator("tbody tr", has_text=text)

    def call_api(self, method, path, body=None):
        """Calls the management API directly, to set up or verify state."""
        headers = {"X-Requested-With": "trivium"}
        url = f"{self.url}api/{path}"
        response = self.page.request.fetch(url, method=method, headers=headers, data=body)
        assert response.ok, response.text()
        return response.json() if response.body() else None
