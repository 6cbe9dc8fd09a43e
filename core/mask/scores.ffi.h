/* For the rates of variants that time themselves. Include it through survey.h. */

/* How many scores are seen. A causal diagonal counts half, which gives the customary half of the square. */
vea_status vea_count_scores(const vea_pattern *pattern, const vea_sizes *sizes, double *scores);
