// A kernel's parameter, and the terms that an edge gives: its factors' product, times its winner
// mask.

// The row of the table that a row of `carry` belongs to, or -1, and how many edges it holds.
struct alignas(8) Label {
  int target;
  unsigned count;
};

// Every field takes 8 bytes. `argument_names` in variants.py reads their names from here.
struct Arguments {
  const int* ids;
  const int* sources;  // null: an edge reads the row of its own number
  const int* numbers;  // where each edge stood before a sort; null: where it stands
  const X* x;
  const Y* y;
  const Weights* weights;
  const WinnerX* winner_x;
  const WinnerWeights* winner_weights;
  const WinnerValue* winner_value;
  const WinnerEdge* winner_edge;
  const float* shares;     // a softmax, shaped like x
  const unsigned* firsts;  // the largest Term::number of each segment
  Total* out;              // a table of totals
  Result* result;          // finished rows
  unsigned* counts;        // the edges of each row of the table, or without kCounts 1 if it has any
  Total* carry;            // two rows for each tile of every level; see tile.cuh
  Label* labels;           // of those rows, for each strip
  unsigned* arrivals;      // see join.cuh
  double* hubs;            // see hubs.cuh; null: there are none
  int64 edges, nodes, segments, width;
  int64 heads, span;   // weights per edge, and the columns that each is for
  int64 log2_lanes;    // a group has 2^log2_lanes lanes
  int64 strips;        // blocks side by side across a row
  int64 tiles;         // of edges
  int64 carry_rows;    // of all levels
  int64 table_rows;    // the number of segments, or with onto_sources of nodes
  int64 copies;        // of the table, in out
  int64 onto_sources;  // whether the table has a row per node, and not per segment
  int64 negated;       // whether keys are those of minus the product
  int64 fill;          // the bits of the float that an empty segment gets
  int64 samples;       // rows of hubs
  int64 finishes;      // whether this is the second launch of hubs.cuh or of a softmax
};

// For each row of `out`, 1 + the number of its row of `hubs`, or 0. They lie behind those rows.
JAXOPS_INLINE unsigned* marks(const Arguments& a) {
  return reinterpret_cast<unsigned*>(a.hubs + a.samples * a.width);
}

// One lane's columns of a row.
template <class T> struct alignas(kVector * sizeof(T) < 16 ? kVector * sizeof(T) : 16) Columns {
  T at[kVector];
};
using Floats = Columns<float>;
using Totals = Columns<Total>;

// Its indices are always safe to read at: one that was out of range has become 0.
struct Edge {
  int number, id, source;
  bool real;
};

JAXOPS_INLINE Edge checked_edge(const Arguments& a, int number, int id, int source) {
  const bool has_id = unsigned(id) < unsigned(a.segments);
  const bool has_source = unsigned(source) < unsigned(a.nodes);
  return {number, has_id ? id : 0, has_source ? source : 0, has_id && has_source};
}

struct Place {
  unsigned column, head;
};

// Multiplies `into` by the values from `table[offset]` on, or all of it by one if `kOne`.
template <bool kOne = false, class T>
JAXOPS_INLINE void multiply(Floats& into, const T* table, int64 offset) {
  if constexpr (kGiven<T>) {
    const auto packed = load<(kOne ? 1 : kVector)>(table + offset);
#pragma unroll
    for (int k = 0; k < kVector; ++k) into.at[k] *= widen<T>(packed.bits(kOne ? 0 : k));
  }
}

template <class A, class B, class C>
JAXOPS_INLINE Floats product(const Arguments& a, Edge edge, Place place, const A* x, const B* y,
                             const C* weights) {
  Floats out;
#pragma unroll
  for (int k = 0; k < kVector; ++k) out.at[k] = 1;
  multiply(out, x, edge.source * a.width + place.column);
  multiply(out, y, edge.id * a.width + place.column);
  multiply<!kWeightPerColumn>(out, weights, edge.number * a.heads + place.head);
  return out;
}

// A bit for each of the lane's columns, set where the edge won the max or min.
JAXOPS_INLINE unsigned winner_mask(const Arguments& a, Edge edge, Place place) {
  constexpr const absent* none = nullptr;
  unsigned open = 0;
  if constexpr (kGiven<WinnerEdge>) {
    const auto winners = load<kVector>(a.winner_edge + edge.id * a.width + place.column);
#pragma unroll
    for (int k = 0; k < kVector; ++k) open |= unsigned(int(winners.bits(k)) == edge.number) << k;
  } else if constexpr (kGiven<WinnerValue>) {
    const Floats own = product(a, edge, place, a.winner_x, none, a.winner_weights);
    const Floats best = product(a, edge, place, none, a.winner_value, none);
#pragma unroll
    for (int k = 0; k < kVector; ++k) {
      open |= unsigned(own.at[k] == best.at[k] || own.at[k] != own.at[k]) << k;
    }
  } else {
    open = ~0u;
  }
  return open;
}

// No value has a key under 2, so 0 marks an empty segment.
JAXOPS_INLINE unsigned key_of(float value, bool negated) {
  const unsigned bits = __float_as_uint(value) ^ (negated ? kSignBit : 0);
  return value != value ? ~0u : bits & kSignBit ? ~bits : bits | kSignBit;
}

JAXOPS_INLINE float value_of(unsigned key, bool negated) {
  return __uint_as_float((key & kSignBit ? key ^ kSignBit : ~key) ^ (negated ? kSignBit : 0));
}

JAXOPS_INLINE Total term_of(const Arguments& a, float value, int number) {
  if constexpr (kTerm == Term::key) return Total(key_of(value, a.negated));
  else if constexpr (kTerm == Term::number) return Total(~unsigned(number));
  else if constexpr (kTerm == Term::one) return Total(1);
  else return Total(value);
}

// The terms of an edge. Those of one that is not real mean nothing.
JAXOPS_INLINE Totals terms(const Arguments& a, Edge edge, Place place) {
  const Floats values = product(a, edge, place, a.x, a.y, a.weights);
  const unsigned open = winner_mask(a, edge, place);
  Totals out;
#pragma unroll
  for (int k = 0; k < kVector; ++k) {
    out.at[k] = open >> k & 1 ? term_of(a, values.at[k], edge.number) : Total(0);
  }
  if constexpr (kTerm == Term::deviation) {
    // A padding edge has the id 0, and that segment may be empty.
    const unsigned first = edge.real ? ~a.firsts[edge.id] : 0;
    const auto pivot = load<kVector>(a.x + first * a.width + place.column);
#pragma unroll
    for (int k = 0; k < kVector; ++k) out.at[k] -= widen<X>(pivot.bits(k));
  } else if constexpr (kTerm == Term::share) {
    const auto shares = load<kVector>(a.shares + edge.source * a.width + place.column);
#pragma unroll
    for (int k = 0; k < kVector; ++k) {
      const float share = widen<float>(shares.bits(k));
      out.at[k] = share == 0 ? 0 : share * out.at[k];  // a row with no share may be infinite
    }
  }
  return out;
}

// A group's entries of an index array, and `beyond` past its end.
JAXOPS_INLINE void read_indices(int (&out)[kRows], const int* from, int64 start, int64 size,
                                int beyond) {
  if (start + kRows <= size) {
    const auto packed = load<kRows>(from + start);
#pragma unroll
    for (int i = 0; i < kRows; ++i) out[i] = int(packed.bits(i));
  } else {
#pragma unroll
    for (int i = 0; i < kRows; ++i) out[i] = start + i < size ? from[start + i] : beyond;
  }
}

// The kRows edges from `start` on. Those past the last are padding.
JAXOPS_INLINE void read_edges(const Arguments& a, int64 start, Edge (&edges)[kRows]) {
  int ids[kRows], numbers[kRows], sources[kRows];
  read_indices(ids, a.ids, start, a.edges, -1);
#pragma unroll
  for (int i = 0; i < kRows; ++i) numbers[i] = start + i < a.edges ? int(start + i) : 0;
  if (kIndirect && a.numbers) read_indices(numbers, a.numbers, start, a.edges, 0);
#pragma unroll
  for (int i = 0; i < kRows; ++i) sources[i] = numbers[i];
  if (kIndirect && a.sources) read_indices(sources, a.sources, start, a.edges, -1);
#pragma unroll
  for (int i = 0; i < kRows; ++i) edges[i] = checked_edge(a, numbers[i], ids[i], sources[i]);
}
