"""The Chat page, against real nodes and the real llama-server."""

import urllib.request

from neargpu.api import actions
from testbed.llama import lending_models
from testbed.user import until


def test_adding_a_model_talking_stopping_and_copying_the_endpoint(drive, machine, smol, tmp_path):
    den, laptop = lending_models(machine("den", start=False)), machine("laptop")
    (tmp_path / "notes.gguf").write_text("notes")

    async def scenario(user):
        from PySide6.QtGui import QGuiApplication

        page = user.window.chat
        await user.turn_to("Chat")
        await user.click(page.add, "Add a model…")
        dialog = await user.dialog()
        dialog.source.setText(str(tmp_path / "notes.gguf"))
        await user.click(dialog.confirm, "Add")
        await until(lambda: "is not a GGUF file" in dialog.message.text())
        await user.click(dialog.browse, "Browse…")
        await user.choose_file(smol)
        await until(lambda: dialog.source.text().endswith("smol.gguf"))
        await user.click(dialog.confirm, "Add")
        await until(lambda: page.models.currentText() == "smol" and "Attach a GPU" in page.state.text())

        page.prompt.setText(question := "Tell me a <b>long</b> story about a dragon.")
        await user.click(page.send, "Send")
        await until(lambda: "No GPU is attached" in page.problem.text() and page.prompt.text() == question)
        laptop.attach_to(den)
        await user.turn_to("Nearby")
        await user.click(user.panel.chat, "Chat")
        await user.click(page.new, "New chat")
        await user.click(page.send, "Send")
        await until(lambda: page.stop.isVisible() and den.name in page.state.text())
        await until(lambda: len(page.transcript.toPlainText()) > len(question) + 14)
        assert page.transcript.toPlainText().startswith(f"You\n{question}\nsmol\n")
        page.stop.click()
        await until(lambda: page.send.isVisible() and not laptop.ask(actions.GetLoaded())[0].requests)
        assert not page.problem.isVisible()

        await user.click(page.endpoint, "Use in other apps…")
        dialog = await user.dialog()
        await user.click(dialog.confirm, "Turn it on")
        await user.click((await until(lambda: dialog.rows.widgets.get("Ollama host"))).copy, "Copy")
        asked = b'{"model": "smol", "prompt": "Count to ten.", "options": {"num_predict": 4, "temperature": 0}}'
        urllib.request.urlopen(f"{QGuiApplication.clipboard().text()}/api/generate", asked).read()  # noqa: ASYNC210
        await user.click(dialog.cancel, "Close")
        await until(lambda: "tokens a second" in page.state.text())
        await user.turn_to("Nearby")
        await until(lambda: user.figures.tokens.figure.text().endswith(" /s") and user.figures.first_token.isVisible())

    drive(scenario, laptop)


def test_a_models_markdown_is_shown_and_loads_nothing(qt, qtbot, tmp_path):
    from PySide6.QtGui import QImage

    from neargpu.ui.pages.transcript import Transcript

    QImage(9, 9, QImage.Format.Format_Mono).save(picture := str(tmp_path / "secret.png"))
    qtbot.addWidget(transcript := Transcript())
    transcript.begin_turn("Hi", "toy")
    transcript.show_answer("Earlier")
    live = f"![a]({picture}) <img src='{picture}'> [bank](http://evil.example) [![b]({picture})](x)"
    transcript.show_answer(f"**Bold** {live}\n\n| a |\n|---|\n| ![c]({picture}) |\n\n```\n<b>![x](y)\n```")
    text, html = transcript.toPlainText(), transcript.toHtml()
    assert "<img" not in html and "href=" not in html and "Earlier" not in text and "**" not in text
    assert all(words in text for words in ("Bold [image] <img src=", "bank (http://evil.example)", "<b>![x](y)"))
