package mover

import (
	"bytes"
	"cmp"
	"crypto/aes"
	"crypto/cipher"
	"iter"
	"math"
	"slices"
)

const (
	minChunk = 64 << 10
	maxChunk = 16 << 20
	// maxChunks is how many a volume is cut into before they are made larger. Their sums then take 128 MiB.
	maxChunks = 8 << 20
	// blockSize is the unit of holes.
	blockSize  = 4 << 10
	sumKeySize = 16
)

func chunkSizeFor(volume int64) int64 {
	size := int64(minChunk)
	for size < maxChunk && volume/size > maxChunks {
		size *= 2
	}
	return size
}

// A sum stands for the data of one chunk.
type sum [16]byte

var (
	// hole stands for a chunk of zeros, and stale for one whose data is not known.
	hole  = sum{}
	stale = sum{1}
)

// A chunker cuts files into chunks, and sums those.
//
// The sum is GMAC, which is four times as fast as SHA-256. It needs no fresh nonce here: sums never leave
// the two movers, so whoever writes to the volume learns nothing from which to build two chunks with one sum.
type chunker struct {
	size  int64
	gmac  cipher.AEAD
	nonce []byte
}

func newChunker(key []byte, size int64) (*chunker, error) {
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	gmac, err := cipher.NewGCM(block)
	if err != nil {
		return nil, err
	}
	return &chunker{size: size, gmac: gmac, nonce: make([]byte, gmac.NonceSize())}, nil
}

func (c *chunker) sum(data []byte) sum {
	if isZero(data) {
		return hole
	}
	return sum(c.gmac.Seal(nil, c.nonce, nil, data))
}

// count returns how many chunks begin before an offset.
func (c *chunker) count(offset int64) int64 {
	if offset%c.size == 0 {
		return offset / c.size
	}
	return offset/c.size + 1
}

var zeros = make([]byte, blockSize)

func isZero(data []byte) bool {
	for block := range slices.Chunk(data, blockSize) {
		if !bytes.Equal(block, zeros[:len(block)]) {
			return false
		}
	}
	return true
}

// contents describe what a file of the target holds. Both ends keep them, and change them in step.
type contents struct {
	size int64
	// pages are in order. Where there is none, the file has a hole.
	pages []page
}

// A page has the sums of up to pageChunks chunks, from the one with the index first.
type page struct {
	first int64
	sums  []sum
}

const pageChunks = 64

func (c *contents) find(index int64) (int, bool) {
	return slices.BinarySearchFunc(c.pages, index-index%pageChunks, func(p page, first int64) int { return cmp.Compare(p.first, first) })
}

func (c *contents) get(index int64) sum {
	i, found := c.find(index)
	if !found || index%pageChunks >= int64(len(c.pages[i].sums)) {
		return hole
	}
	return c.pages[i].sums[index%pageChunks]
}

func (c *contents) set(index int64, s sum) {
	i, found := c.find(index)
	if !found {
		c.pages = slices.Insert(c.pages, i, page{first: index - index%pageChunks})
	}
	p := &c.pages[i]
	for int64(len(p.sums)) <= index-p.first {
		p.sums = append(p.sums, hole)
	}
	p.sums[index-p.first] = s
}

// between yields the chunks that are not holes, from one index up to another.
func (c *contents) between(from, to int64) iter.Seq2[int64, sum] {
	return func(yield func(int64, sum) bool) {
		for i, _ := c.find(from); i < len(c.pages) && c.pages[i].first < to; i++ {
			for n, s := range c.pages[i].sums {
				index := c.pages[i].first + int64(n)
				if s != hole && from <= index && index < to && !yield(index, s) {
					return
				}
			}
		}
	}
}

func (c *contents) all() iter.Seq2[int64, sum] { return c.between(0, math.MaxInt64) }

// punch makes holes of the chunks from one index up to another, and reports whether any was not one.
func (c *contents) punch(from, to int64) (punched bool) {
	for index := range c.between(from, to) {
		c.set(index, hole)
		punched = true
	}
	return punched
}

// resize forgets the chunks beyond a new size. The sum of one that is cut or padded no longer holds.
func (c *contents) resize(size int64, chunks *chunker) {
	edge := min(size, c.size)
	if size != c.size && edge%chunks.size != 0 && c.get(edge/chunks.size) != hole {
		c.set(edge/chunks.size, stale)
	}
	c.punch(chunks.count(size), math.MaxInt64)
	c.size = size
}
