"""Uses the page as a visitor would. Without WebGPU these tests fail; they never skip."""

import re
import unittest
from pathlib import Path

from browser import Browser, chromium, running, wait_until

MANIFEST = Path(__file__).parents[1] / "Cargo.toml"
SERVE = ["cargo", "run", "--locked", "--manifest-path", str(MANIFEST), "--", "0"]

# The software adapter everywhere, so that every machine sees the same page.
WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]

LAST_STEP = 400
START_LOSS = 0.1 * (-0.3 - 1) ** 2 + (2.6 - 0.3**2) ** 2
# f32, bf16 and f16 weights with full, compact and minimal state; for f32, minimal is compact.
FORMATS = 8
# WebDriver's codes for two keys.
HOME, END = "\ue011", "\ue010"

CHOOSE_ALL = "document.querySelectorAll('#methods input:not(:checked)').forEach((box) => box.click())"
LOSSES = """[...document.querySelectorAll("#racers tr:not([hidden])")]
    .map((row) => [row.dataset.method, row.querySelector(".loss").textContent])"""
# From inside the page, so that a slow machine cannot pause too late.
PAUSE_AFTER_ONE_FRAME = """new MutationObserver((_, observer) => {
    observer.disconnect();
    document.getElementById("pause").click();
}).observe(document.getElementById("step"), { childList: true })"""

url = ""


def setUpModule() -> None:
    global url
    url = unittest.enterModuleContext(running(SERVE, r"^Open (\S+)"))


class WithoutWebGpu(unittest.TestCase):
    def test_the_page_says_so(self) -> None:
        browser = self.enterContext(chromium("--disable-gpu"))
        browser.visit(url)
        wait_until(
            lambda: browser.text("#problem") or browser.text("#adapter"),
            "the page to start",
        )
        self.assertIn("no WebGPU", browser.text("#problem"))
        self.assertEqual(browser.text("main"), "")


class WithWebGpu(unittest.TestCase):
    browser: Browser

    @classmethod
    def setUpClass(cls) -> None:
        cls.browser = cls.enterClassContext(chromium(*WEBGPU))

    def setUp(self) -> None:
        self.browser.visit(url)
        self.wait_for_text("#step", r"[1-9]\d*")

    def tearDown(self) -> None:
        self.assertEqual(self.browser.complaints(), [])

    def wait_for_text(self, selector: str, pattern: str) -> None:
        def shown() -> bool:
            self.assertEqual(self.browser.text("#problem"), "")
            return re.fullmatch(pattern, self.browser.text(selector)) is not None

        wait_until(shown, f"{selector} to show {pattern}")

    def pause(self) -> None:
        self.browser.click("#pause")
        self.wait_for_text("#pause", "Resume")

    def finish(self) -> dict[str, str]:
        """Resumes a paused race, pauses it at its end, and gives each method's loss."""
        self.browser.click("#pause")
        self.wait_for_text("#step", str(LAST_STEP))
        self.pause()
        return dict(self.browser.evaluate(LOSSES))

    def picture(self) -> str:
        return str(self.browser.evaluate("document.getElementById('plot').toDataURL()"))

    def press_check(self, button: str) -> tuple[str, str]:
        """Gives the state that a check ends in, and its text."""
        state = f"document.getElementById('{button}-result').dataset.state"
        self.browser.click(f"#{button}")
        wait_until(
            lambda: self.browser.evaluate(state) in ("passed", "failed"),
            f"#{button} to end",
        )
        return self.browser.evaluate(state), self.browser.text(f"#{button}-result")

    def methods(self) -> list[str]:
        labels = "[...document.querySelectorAll('#methods label')]"
        return list(self.browser.evaluate(f"{labels}.map((label) => label.textContent)"))

    def test_race_takes_every_method_downhill(self) -> None:
        self.pause()
        self.browser.evaluate(CHOOSE_ALL)
        self.wait_for_text("#step", "0")
        at_the_start = self.picture()
        losses = self.finish()
        self.assertEqual(list(losses), self.methods())
        for method, loss in losses.items():
            self.assertLess(float(loss), START_LOSS / 3, method)
        self.assertNotEqual(self.picture(), at_the_start)

    def test_race_follows_the_learning_rates(self) -> None:
        self.pause()
        self.browser.press("#racers [data-method=Adam] input", HOME)
        self.browser.press("#racers [data-method=SGD] input", END)
        self.wait_for_text("#step", "0")
        losses = self.finish()
        self.assertGreater(float(losses["Adam"]), START_LOSS / 2)
        self.assertEqual(losses["SGD"], "diverged")
        self.assertLess(float(losses["Momentum"]), 0.01)

    def test_checkpoint_resumes_in_a_new_optimizer(self) -> None:
        self.pause()
        self.browser.click("#restart")
        self.wait_for_text("#step", "0")
        self.browser.evaluate(PAUSE_AFTER_ONE_FRAME)
        self.browser.click("#pause")
        self.wait_for_text("#step", r"[1-9]\d*")
        self.wait_for_text("#pause", "Resume")
        saved_at = self.browser.text("#step")
        self.assertLess(int(saved_at), LAST_STEP)
        self.browser.click("#save")
        self.wait_for_text("#checkpoint", rf"Step {saved_at}, \d+ bytes")
        uninterrupted = self.finish(), self.picture()

        self.browser.click("#restart")
        self.wait_for_text("#step", "0")
        self.browser.click("#restore")
        self.wait_for_text("#step", saved_at)
        self.assertEqual((self.finish(), self.picture()), uninterrupted)

    def test_large_vector_is_checked_and_timed(self) -> None:
        self.pause()
        self.browser.click("#trial-length option")
        state, text = self.press_check("trial")
        self.assertEqual(state, "passed", text)
        self.assertIn("AdamW on 1,048,576 parameters matches", text)
        self.assertRegex(text, r"A step takes \d+\.\d+ ms")
        self.assertIn("on a software adapter", text)

    def test_conformance_holds_for_every_rule_and_format(self) -> None:
        self.pause()
        state, text = self.press_check("conformance")
        self.assertEqual(state, "passed", text)
        self.assertGreater(int(text.split()[0]), len(self.methods()) * FORMATS)

    def test_filter_that_matches_nothing_is_no_pass(self) -> None:
        self.browser.press("#conformance-filter", "<b>none</b>")
        self.assertEqual(
            self.press_check("conformance"),
            ("failed", 'No case has "<b>none</b>" in its name.'),
        )
