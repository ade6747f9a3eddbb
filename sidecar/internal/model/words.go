package model

import (
	"fmt"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
)

// Size formats bytes the way users write them, to one decimal place.
func Size(bytes int64) string {
	exact := resource.NewQuantity(bytes, resource.BinarySI).String()
	if len(exact) <= len("1023Mi") || bytes < 1024 {
		return exact
	}
	value, unit := float64(bytes), -1
	for ; value >= 1024; unit++ {
		value /= 1024
	}
	return strconv.FormatFloat(value, 'f', 1, 64) + string("KMGTPE"[unit]) + "i"
}

// Count returns "1 noun" or "n nouns".
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}

// FirstFew lists some items, and counts the rest.
func FirstFew(items []string) string {
	const few = 5
	if len(items) > few {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:few], ", "), len(items)-few)
	}
	return strings.Join(items, ", ")
}
