"""This module says which answers each button of a chat asks for."""

import secrets
from typing import Literal

from pydantic import BaseModel, NonNegativeInt

from kobento.engine.errors import InvalidRequest
from kobento.server.ui.reply import Reply
from kobento.server.ui.transcript import Answer, Turn


class Press(BaseModel, from_attributes=True):
    """This says which button was pressed: Send, or one in the transcript."""

    action: Literal["send", "edit", "retry", "continue"]
    turn: NonNegativeInt = 0
    answer: NonNegativeInt = 0
    text: str = ""  # the message that is sent, or the edited one
    attached: list[str] = []  # the names of its pictures
    urls: dict[str, str] = {}  # all the chat's pictures as data URLs, by their names

    def reply(self, turns: list[Turn], models: list[str], remembers: bool) -> Reply:
        """Returns the reply that the press asks for. It replaces the pressed turn and drops those after it."""
        if self.action == "send":
            return self._new_turn(turns if remembers else [], self.text, self.attached, models)
        if self.turn >= len(turns) or self.answer >= len(turns[self.turn].answers):
            raise InvalidRequest("That answer is no longer in the chat. Reload the page.")
        earlier = turns[: self.turn]
        turn = turns[self.turn].model_copy(deep=True)
        if self.action == "edit":
            return self._new_turn(earlier, self.text, turn.pictures, models)
        if self.action == "retry":
            if len(turn.answers) == 1:
                return self._new_turn(earlier, turn.question, turn.pictures, models)
            turn.answers[self.answer] = Answer(model=turn.answers[self.answer].model)
        return Reply(earlier, turn, [turn.answers[self.answer]], self.urls)

    def _new_turn(self, earlier: list[Turn], question: str, pictures: list[str], models: list[str]) -> Reply:
        if not (question.strip() or pictures):
            raise InvalidRequest("The message is empty.")
        answers = [Answer(model=model) for model in models]
        turn = Turn(key=secrets.token_hex(4), question=question, pictures=pictures, answers=answers)
        return Reply(earlier, turn, turn.answers, self.urls)
