"""Senders and a receiver under seeded kills, stops, cancels, timeouts and closes. Every byte is checked.

This file is also the other processes' program. SOAK_SEED and SOAK_ROUNDS choose a different or longer run.
"""

import collections
import contextlib
import os
import random
import signal
import sys
import threading
import time

import sennit

PATIENCE = 30
SEED = int(os.environ.get("SOAK_SEED", "1"))
ROUNDS = int(os.environ.get("SOAK_ROUNDS", "8"))
SIZES = [0, 8, 8, 100, 100, 5000, 30_000, 100_000, 1 << 20, 5 << 20]
LARGEST = max(SIZES)
NOISE = random.Random(0).randbytes(2 * LARGEST)
FATES = ["exit", "close", "close peer", "killed", "dropped"]


def content(seed, number):
    dice = random.Random(f"{seed} {number}")
    start = dice.randrange(LARGEST)
    return NOISE[start : start + dice.choice(SIZES)]


def note(journal, *words):
    """One write, so that a kill leaves no half line."""
    os.write(journal, " ".join(map(str, words)).encode() + b"\n")


def send_until_the_end(address, handle, seed, fate, path):
    dice = random.Random(seed)
    journal = os.open(path, os.O_WRONLY | os.O_APPEND)
    endpoint = sennit.Endpoint(name=seed)
    peer = endpoint.connect(address, PATIENCE)
    sends = collections.deque()
    with contextlib.suppress(sennit.PeerLostError):
        peer.notify(b"").wait(PATIENCE)
        remote = peer.attach(bytes.fromhex(handle))
        for number in range(dice.randrange(5, 120) if fate in FATES[:3] else sys.maxsize):
            buffer = bytearray(content(seed, number))
            sends.append((number, buffer, peer.send(buffer, number)))
            if dice.random() < 0.15:
                dice.choice(sends)[2].cancel()
            if dice.random() < 0.1:
                room, offset = bytearray(dice.choice(SIZES)), dice.randrange(LARGEST)
                read = remote.read(room, remote_offsets=offset)
                if dice.random() < 0.3:
                    read.cancel()
                with contextlib.suppress(sennit.CancelledError):
                    read.wait(PATIENCE)
                    assert room == NOISE[offset : offset + len(room)]
            if dice.random() < 0.1:
                # It writes what is there already, so any other byte shows.
                offset = dice.randrange(LARGEST)
                source = bytearray(NOISE[offset : offset + dice.choice(SIZES)])
                write = remote.write(source, remote_offsets=offset)
                if dice.random() < 0.3:
                    write.cancel()
                with contextlib.suppress(sennit.CancelledError):
                    write.wait(PATIENCE)
                source[:] = bytes(len(source))
            while len(sends) > dice.randrange(8):
                oldest, buffer, request = sends.popleft()
                try:
                    request.wait(PATIENCE)
                    note(journal, oldest, "done")
                except sennit.CancelledError:
                    note(journal, oldest, "cancelled")
                buffer[:] = bytes(len(buffer))
    if fate == "close peer":
        peer.close()
    if fate == "close":
        endpoint.close()
    os._exit(0)


class Inbox:
    """The messages of one sender."""

    def __init__(self, seed, peer=None):
        self.seed, self.peer = seed, peer
        self.dice = random.Random(f"receiver {seed}")
        self.room = bytearray(LARGEST)
        self.outcomes = []  # A message's number, or None for a receive that failed.
        self.ended = False
        self.last_news = time.monotonic()
        self.resume_at = None  # Set while the sender is stopped.

    def post(self, room):
        """Each of these patterns matches every message."""
        return self.peer.recv(room, tag=0, ignore=2 ** self.dice.choice([32, 48, 64]) - 1)

    def receive(self):
        """Posts a few receives, takes some of their results, and drops the others in any order."""
        rooms = [self.dice.choice([None, self.room]), *[None] * self.dice.randrange(3)]
        too_small = self.post(bytearray(4)) if self.dice.random() < 0.3 else None
        requests = [self.post(room) for room in rooms]
        del too_small
        if self.dice.random() < 0.2:
            requests[-1].cancel()
        count, timeouts = self.dice.randrange(len(requests) + 1), [0, 0.0001, 0.002]
        if self.resume_at is None and self.dice.random() < 0.2:
            with contextlib.suppress(sennit.TimedOutError, sennit.CancelledError, sennit.PeerLostError):
                requests[-1].wait(0.002)
                count, timeouts = len(requests), [PATIENCE]  # So the earlier ones have messages too.
        for index in range(count):
            try:
                status = requests[index].wait(self.dice.choice(timeouts))
            except sennit.TimedOutError:
                break
            except sennit.CancelledError:
                continue
            except sennit.PeerLostError:
                self.outcomes.append(None)
                # No sender has this many sends open, so nothing lies behind these failures.
                self.ended = self.outcomes[-12:] == [None] * 12
            else:
                got = status.data if rooms[index] is None else self.room[: status.size]
                intact = got == content(self.seed, status.tag)
                assert intact, f"message {status.tag} of {self.seed}"
                self.outcomes.append(status.tag)
            self.last_news = time.monotonic()
        while requests:
            requests.pop(self.dice.randrange(len(requests)))


class Sender(Inbox):
    """A sending process."""

    def __init__(self, start, address, handle, seed, fate, folder):
        super().__init__(seed)
        self.fate, self.journal = fate, folder / seed
        self.journal.touch()
        self.process = start(__file__, "send", address, handle, seed, fate, self.journal).process
        self.fatal_count = self.dice.randrange(1, 100)

    def ends(self):
        """What became of each send, as far as the sender has learnt."""
        return {int(number): end for number, end in map(str.split, self.journal.read_text().splitlines())}

    def disturb(self):
        if self.resume_at is not None and time.monotonic() > self.resume_at:
            self.process.send_signal(signal.SIGCONT)
            self.resume_at = None
        elif self.resume_at is None and self.dice.random() < 0.02:
            self.process.send_signal(signal.SIGSTOP)
            self.resume_at = time.monotonic() + self.dice.uniform(0, 0.03)
        if len(self.outcomes) >= self.fatal_count and self.fate == "killed":
            self.process.kill()
        if len(self.outcomes) >= self.fatal_count and self.fate == "dropped":
            self.peer.close()
            self.ended = True

    def check(self):
        self.process.send_signal(signal.SIGCONT)
        assert self.process.wait(PATIENCE) == (-signal.SIGKILL if self.fate == "killed" else 0), self.seed
        journal = self.ends()
        received = [number for number in self.outcomes if number is not None]
        assert received == sorted(set(received)), self.seed
        assert not [number for number in received if journal.get(number) == "cancelled"], self.seed
        last = max(received, default=-1) if self.fate == "dropped" else sys.maxsize
        done = {number for number, end in journal.items() if end == "done" and number <= last}
        assert done <= set(received), self.seed
        return len(received)


def share_noise(endpoint):
    allocated = endpoint.allocate(len(NOISE))
    memoryview(allocated)[:] = NOISE
    return [allocated, endpoint.register(bytearray(NOISE))]


def receive_until_killed(turn, senders):
    """Prints its address and a handle, and then each message's sender and number."""
    endpoint = sennit.Endpoint()
    region = share_noise(endpoint)[int(turn) % 2]
    note(sys.stdout.fileno(), endpoint.address, region.handle.hex())
    peers = [endpoint.notification().wait(PATIENCE).source for _ in range(int(senders))]
    inboxes = [Inbox(peer.name, peer) for peer in peers]
    while True:
        for inbox in inboxes:
            inbox.receive()
            while inbox.outcomes:
                note(sys.stdout.fileno(), inbox.seed, inbox.outcomes.pop(0))


def test_soak(link, start, tmp_path):
    received = 0
    with sennit.Endpoint() as endpoint:
        regions = share_noise(endpoint)
        for turn in range(ROUNDS):
            senders = [
                Sender(
                    start,
                    endpoint.address,
                    regions[turn % 2].handle.hex(),
                    f"{SEED}.{turn}.{index}",
                    fate,
                    tmp_path,
                )
                for index, fate in enumerate(FATES)
            ]
            unmet = {sender.seed: sender for sender in senders}
            while unmet:
                first = endpoint.notification().wait(PATIENCE).source
                unmet.pop(first.name).peer = first
            while running := [sender for sender in senders if not sender.ended]:
                for sender in running:
                    assert time.monotonic() < sender.last_news + PATIENCE, f"{sender.seed} hangs"
                    sender.receive()
                    sender.disturb()
            received += sum(sender.check() for sender in senders)
        assert endpoint.peers == []
    assert received > 50 * ROUNDS


def stop(process, seconds):
    process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)


def test_soak_of_the_receiver(link, start, tmp_path, monkeypatch):
    """It is stopped now and then, and at last killed. No sender may hang, give up or read wrong bytes."""
    monkeypatch.setenv("FI_SENNIT_PEER_TIMEOUT", "1 s")
    for turn in range(ROUNDS):
        dice = random.Random(f"{SEED} {turn}")
        seeds = [f"{SEED}.{turn}.{index}" for index in range(3)]
        receiver = start(__file__, "receive", turn, len(seeds))
        address, handle = receiver.line().split()
        senders = [Sender(start, address, handle, seed, "outlives", tmp_path) for seed in seeds]
        received = {seed: [] for seed in seeds}
        quota = dice.randrange(1, 100)
        # Once, over TCP, it is stopped for longer than a cut path would last.
        long_stop = turn == 0 and link == "tcp"
        watchdog = threading.Timer(PATIENCE, receiver.process.kill)
        watchdog.start()
        try:
            while short := [seed for seed in seeds if len(received[seed]) < quota]:
                line = receiver.line()
                assert line, f"the receiver has ended, or {short} hang"
                seed, number = line.split()
                received[seed].append(int(number))
                if long_stop or dice.random() < 0.02:
                    stop(receiver.process, 3.6 if long_stop else dice.uniform(0, 0.05))
                    receiver.process.send_signal(signal.SIGCONT)
                    long_stop = False
        finally:
            watchdog.cancel()
        if dice.random() < 0.5:
            stop(receiver.process, dice.uniform(0, 0.05))
        assert [program.process.poll() for program in (receiver, *senders)] == [None] * (1 + len(senders))
        receiver.kill()
        for sender in senders:
            assert sender.process.wait(PATIENCE) == 0, sender.seed
            ends, numbers = sender.ends(), received[sender.seed]
            assert numbers == sorted(set(numbers)), sender.seed
            # Up to the last one received, it is exactly the cancelled ones that are missing.
            for number in ends.keys() & range(max(numbers, default=-1) + 1):
                assert (ends[number] == "done") == (number in numbers), f"message {number} of {sender.seed}"


if __name__ == "__main__":
    {"send": send_until_the_end, "receive": receive_until_killed}[sys.argv[1]](*sys.argv[2:])
