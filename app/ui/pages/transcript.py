"""A conversation on the screen. A model's Markdown is shown with no HTML, links or images, so it loads nothing."""

from typing import Any

from PySide6.QtGui import QFont, QTextBlockFormat, QTextCharFormat, QTextCursor, QTextDocument, QTextDocumentFragment
from PySide6.QtWidgets import QTextEdit

_PLAIN_MARKDOWN = QTextDocument.MarkdownFeature.MarkdownDialectGitHub | QTextDocument.MarkdownFeature.MarkdownNoHTML


def inert(markdown: str) -> QTextDocumentFragment:
    """A document that is never laid out fetches no image, so they are taken out there."""
    document, live = QTextDocument(), []
    document.setMarkdown(markdown, _PLAIN_MARKDOWN)
    for number in range(document.blockCount()):
        parts: Any = document.findBlockByNumber(number).begin()
        for part in parts:
            if (look := part.fragment().charFormat()).isImageFormat() or look.isAnchor():
                live.append((part.fragment().position(), part.fragment().length(), part.fragment().text(), look))
    cursor = QTextCursor(document)
    for start, length, text, look in reversed(live):
        cursor.setPosition(start)
        cursor.setPosition(start + length, QTextCursor.MoveMode.KeepAnchor)
        address = f" ({look.anchorHref()})" if look.anchorHref() and not look.anchorHref().endswith(text) else ""
        cursor.insertText("[image]" if look.isImageFormat() else text + address, QTextCharFormat())
    return QTextDocumentFragment(document)


class Transcript(QTextEdit):
    def __init__(self) -> None:
        super().__init__()
        self.setReadOnly(True)
        self.setUndoRedoEnabled(False)
        self.setTabChangesFocus(True)
        self.setAccessibleName("The conversation")
        self._answer_at = 0

    def _new_block(self, top: int) -> QTextCursor:
        cursor, block = QTextCursor(self.document()), QTextBlockFormat()
        cursor.movePosition(QTextCursor.MoveOperation.End)
        block.setTopMargin(top)
        if not self.document().isEmpty():
            cursor.insertBlock(block, QTextCharFormat())
        return cursor

    def begin_turn(self, question: str, model: str) -> None:
        heading = QTextCharFormat()
        heading.setFontWeight(QFont.Weight.Bold)
        self._new_block(16).insertText("You", heading)
        self._new_block(2).insertText(question, QTextCharFormat())
        self._new_block(12).insertText(model, heading)
        self._answer_at = self.document().characterCount() - 1
        self.moveCursor(QTextCursor.MoveOperation.End)

    def show_answer(self, markdown: str) -> None:
        bar, cursor = self.verticalScrollBar(), QTextCursor(self.document())
        following = bar.value() >= bar.maximum() - 4
        cursor.beginEditBlock()
        cursor.setPosition(self._answer_at)
        cursor.movePosition(QTextCursor.MoveOperation.End, QTextCursor.MoveMode.KeepAnchor)
        cursor.removeSelectedText()
        self._new_block(2).insertFragment(inert(markdown))
        cursor.endEditBlock()
        if following:
            bar.setValue(bar.maximum())
