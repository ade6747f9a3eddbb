package loop

import "strings"

// A fairQueue orders a work queue so that namespaces take turns, and one with many
// keys delays the others by one key each. Keys without a namespace share a turn.
type fairQueue[K comparable] struct {
	turns  []string
	queues map[string][]K
	length int
}

func namespaceOf(key any) string {
	text, _ := key.(string)
	if namespace, _, namespaced := strings.Cut(text, "/"); namespaced {
		return namespace
	}
	return ""
}

func (*fairQueue[K]) Touch(K)    {}
func (q *fairQueue[K]) Len() int { return q.length }

func (q *fairQueue[K]) Push(key K) {
	namespace := namespaceOf(key)
	if len(q.queues[namespace]) == 0 {
		q.turns = append(q.turns, namespace)
	}
	q.queues[namespace] = append(q.queues[namespace], key)
	q.length++
}

func (q *fairQueue[K]) Pop() K {
	namespace := q.turns[0]
	keys := q.queues[namespace]
	q.turns = q.turns[1:]
	if len(keys) > 1 {
		q.queues[namespace] = keys[1:]
		q.turns = append(q.turns, namespace)
	} else {
		delete(q.queues, namespace)
	}
	q.length--
	return keys[0]
}
