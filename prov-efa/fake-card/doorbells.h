/* Counting the doorbells that a program rings. It is off unless fake-efa has --count-doorbells. */
#pragma once
#include "calls.h"

/* Starts to count the stores to a page that has just been mapped, if it is a doorbell's. */
void watch_doorbell(void *page, enum area_kind kind);

void forget_doorbell(void *page);
