"""The queue, in a random room: nobody starves, and no place is lost or given twice."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from neargpu.broker.turns import Queue, Ticket, Vacancy

MEMORY = 10
PEOPLE = "abcde"


class Room:
    """A ticket that has its turn stands for the lease that it becomes."""

    def __init__(self, places):
        self.places, self.queue, self.dealt = places, Queue(), []

    def vacancy(self, device):
        held = self.queue.turns(device)
        return Vacancy(
            self.places[device], [each.person for each in held], MEMORY - sum(each.memory for each in held), MEMORY
        )

    def join(self, person, devices=None, memory=0):
        self.queue.tickets.append(ticket := Ticket(person, devices or [*self.places], memory))
        return ticket

    def deal(self):
        for device in self.places:
            before = self.queue.turns(device)
            foreseen = self.queue.would_serve(device, self.vacancy(device))
            self.dealt += (new := self.queue.deal(device, self.vacancy(device)))
            assert new == foreseen
            now, waiting = self.vacancy(device), [each for each in self.queue.order(device) if each.memory <= MEMORY]
            assert len(now.holders) <= now.places and now.memory >= 0 and len(now.holders) == len(before) + len(new)
            assert not (waiting and all(now.fits(each.memory) for each in waiting)), "a place is lost"
            alone = set(now.holders) if len(now.holders) == now.places > 1 else ()
            assert not (new and len(alone) == 1 and any(each.person not in alone for each in waiting)), "one holds all"
        assert len(set(self.dealt)) == len(self.dealt)

    @property
    def running(self):
        return [each for each in self.queue.tickets if each.turn]


ROOMS = st.dictionaries(st.sampled_from("xyz"), st.integers(1, 4), min_size=1).map(Room)


@settings(max_examples=300)
@given(ROOMS, st.integers())
def test_whatever_happens_each_place_has_one_holder_and_all_who_fit_are_served(room, seed):
    chance = random.Random(seed)
    for _ in range(60):
        if chance.random() < 0.6:
            devices = chance.sample([*room.places], chance.randint(1, len(room.places)))
            room.join(chance.choice(PEOPLE), devices, chance.choice([0, 0, 1, 4, 7, MEMORY, MEMORY + 1]))
        elif room.queue.tickets:  # it ends, or gives up waiting
            room.queue.tickets.remove(chance.choice(room.queue.tickets))
        room.deal()
    while room.running:
        room.queue.tickets.remove(chance.choice(room.running))
        room.deal()
    assert all(each.memory > MEMORY for each in room.queue.tickets)


@settings(max_examples=300)
@given(ROOMS, st.integers(), st.integers(0, MEMORY))
def test_a_crowd_that_never_stops_coming_starves_nobody_however_large_their_job(room, seed, memory):
    chance, device = random.Random(seed), next(iter(room.places))

    def crowd():
        for person in PEOPLE:
            while sum(each.person == person and not each.turn for each in room.queue.tickets) < 3:
                room.join(person, memory=chance.randint(0, 4))
            room.deal()

    crowd()
    patient, before = room.join("patient", [device], memory), len(room.dealt)
    room.queue._served[device, "patient"] = next(room.queue._count)  # the worst case: it has just had a turn
    for _ in range(400):
        if patient.turn is None:
            room.queue.tickets.remove(chance.choice(room.running))
            crowd()
    assert patient.turn == device
    ahead = [each.person for each in room.dealt[before : room.dealt.index(patient)] if each.turn == device]
    assert len(ahead) == len(set(ahead))


def test_turns_go_round_by_person_and_the_order_that_is_shown_is_the_one_that_comes():
    room = Room({"x": 1})
    for person in "aaaabbc":
        room.join(person)
        room.deal()
    shown = room.queue.order("x")
    while room.running:
        room.queue.tickets.remove(room.running[0])
        room.deal()
    assert "".join(each.person for each in room.dealt) == "abcabaa" and room.dealt[1:] == shown


def test_one_who_would_hold_every_place_lets_another_go_first():
    room = Room({"x": 2})
    for person in "ab":
        room.join(person)
    room.deal()
    _, other = room.join("a"), room.join("b")
    room.queue.tickets.remove(room.dealt[1])
    room.deal()
    assert room.dealt[2:] == [other]
