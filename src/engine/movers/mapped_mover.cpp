#include "engine/movers/mapped_mover.hpp"

namespace sennit::engine {

using State = memory::SharedRegion::State;

void MappedMover::start(Operation& transfer, std::shared_ptr<const memory::CopyList> copies) {
  const std::size_t size = copies->size;
  transfer.transit().job = std::make_shared<memory::CopyJob>(std::move(copies));
  transfer.transit().mover = this;
  transfer.stage = Stage::copying;
  copying_.push_back(transfer);
  size <= memory::CopyList::chunk_size ? advance(transfer) : helper_.join(transfer.transit().job, size);
}

bool MappedMover::progress() {
  Operation* transfer = copying_.pop_front();
  if (transfer == nullptr) return false;
  copying_.push_back(*transfer);
  advance(*transfer);
  return true;
}

void MappedMover::advance(Operation& transfer) {
  memory::CopyJob& job = *transfer.transit().job;
  if (!job.advance()) return;
  if (job.found() != State::open) {
    const Error error = closed(job.found());
    return operations_.finish(transfer, error.code(), error.what());
  }
  transfer.unlink();
  transfer.stage = Stage::waiting;
  transfer.peer->counts.note_one_sided(transfer.buffer.size, transfer.whole().writes);
  operations_.protocol_of(transfer).on_sent(transfer);
}

void MappedMover::revoke(Operation& transfer, Errc /*outcome*/) { transfer.transit().job->stop(); }

std::size_t MappedMover::moved(const Operation& transfer) const { return transfer.transit().job->copied(); }

Error MappedMover::closed(State state) {
  return state == State::endpoint_closed ? Error(Errc::peer_lost, "lost the peer: it closed its endpoint")
                                         : Error(Errc::bad_key, "the peer has closed this region");
}

}  // namespace sennit::engine
