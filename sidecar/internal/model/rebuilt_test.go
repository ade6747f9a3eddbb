package model

import "testing"

func TestHintNamesItsClaimAndItsPV(t *testing.T) {
	for _, released := range []bool{false, true} {
		hint := HintOf("shop/data", "uid", released)
		if hint.Claim() != Digest("shop/data") || hint.Claim() == Digest("other/data") {
			t.Errorf("%s is for claim %s", hint, hint.Claim())
		}
		if !hint.IsOf("uid") || hint.IsOf("another") {
			t.Errorf("%s mistakes its PV", hint)
		}
		if hint.Released() != released {
			t.Errorf("%s is Released: %t", hint, hint.Released())
		}
	}
}

func TestDamagedHintMatchesNothing(t *testing.T) {
	for _, hint := range []Hint{"", "!", "short", HintOf("shop/data", "uid", false)[:digestLength-1]} {
		if hint.Claim() == Digest("shop/data") || hint.IsOf("uid") {
			t.Errorf("%q matches", hint)
		}
	}
}
