#include "links/common/link.hpp"

namespace sennit::links {

Link::~Link() = default;

bool Link::tick(os::Time) { return false; }

}  // namespace sennit::links
